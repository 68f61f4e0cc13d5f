// The loops of loops.hpp, over the vectors and the few operations that the including file defines.
// Nothing here may call a function of the standard library: the linker could keep this file's copy
// of it, with instructions that another CPU lacks.

typedef int32_t Signed __attribute__((vector_size(4 * kLanes)));

template <typename Vector>
SHARDLOAD_INLINE Vector vector_at(const void* address) {
  Vector vector;
  __builtin_memcpy(&vector, address, sizeof vector);
  return vector;
}

template <typename Vector>
SHARDLOAD_INLINE void put(void* address, Vector vector) {
  __builtin_memcpy(address, &vector, sizeof vector);
}

// It may lie outside the memory.
SHARDLOAD_INLINE void prefetch(const std::byte* address, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) + ahead));
}

SHARDLOAD_INLINE Words larger(Words a, Words b) { return a > b ? a : b; }

SHARDLOAD_INLINE uint32_t largest_of(Words words) {
  uint32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = words[lane] > largest ? words[lane] : largest;
  return largest;
}

// The readers of codes. `next` gives a vector of what they stand for.

template <typename Type>
struct FloatsOf {
  const std::byte* at;
  explicit FloatsOf(const Run& run) : at(run.codes) {}
  Floats next() {
    const Floats values = widen(Type{}, at);
    at += kLanes * sizeof(typename Type::Bits);
    return values;
  }
};

template <typename Type>
struct Spaced {
  const std::byte* at;
  const int64_t step;
  explicit Spaced(const Run& run) : at(run.codes), step(run.step) {}
  Floats next() {
    typedef typename Type::Bits Bits;
    typedef Bits Gathered __attribute__((vector_size(sizeof(Bits) * kLanes)));
    Gathered bits = {};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) bits[lane] = load<Bits>(at + lane * step, 0);
    at += kLanes * step;
    return widen(Type{}, reinterpret_cast<const std::byte*>(&bits));
  }
};

struct Stream {
  const std::byte* at;
  const int64_t step;
  const Words window;
  const Sixteen table;
  explicit Stream(const Run& run)
      : at(run.codes + run.window->byte),
        step(run.step),
        window(vector_at<Words>(run.window->lanes)),
        table(run.meanings) {}
  Floats next() {
    const Words codes = through_window(at, window);
    at += step;
    return table[codes];
  }
};

struct Cycle {
  const std::byte* at;
  const Window *window, *const first, *const end;
  const int64_t step, ahead;
  explicit Cycle(const Run& run)
      : at(run.codes),
        window(run.window),
        first(run.first_window),
        end(run.end_window),
        step(run.step),
        ahead(run.ahead) {}
  Words field() {
    const Window& own = *window++;
    prefetch(at + own.byte, ahead);  // A period may have several cache lines.
    return through_window(at + own.byte, vector_at<Words>(own.lanes));
  }
  void advance() {
    if (window == end) window = first, at += step;
  }
};

struct Nibbles : Cycle {
  const Sixteen table;
  explicit Nibbles(const Run& run) : Cycle(run), table(run.meanings) {}
  Floats next() {
    const Words codes = field();
    advance();
    return table[codes];
  }
};

struct Meanings {
  const float* const all;
  const Sixteen first;
  const int bits, flip, offset;
  const bool has_table;
  explicit Meanings(const Run& run)
      : all(run.meanings),
        first(all),
        bits(run.bits),
        flip(run.flip),
        offset(run.offset),
        has_table(run.has_table) {}
  Floats integers(Words codes) const {
    return __builtin_convertvector((Signed(codes) ^ flip) - offset, Floats);
  }
  Floats operator[](Words codes) const {
    if (!has_table) return integers(codes);
    return bits <= 4 ? first[codes] : picked(all, int64_t{1} << bits, codes);
  }
};

template <int kFields>  // Of integers; or 0, for any number of fields and any meanings.
struct Fields : Cycle {
  const Meanings meanings;
  const int count, *const widths, lowest, highest;
  explicit Fields(const Run& run)
      : Cycle(run),
        meanings(run),
        count(kFields ? kFields : run.fields),
        widths(run.widths),
        lowest(widths[0]),
        highest(widths[count - 1]) {}
  Floats next() {
    Words codes = field() & ((1u << lowest) - 1);
    for (int index = 1, low = lowest; index < (kFields ? kFields : count); ++index) {
      const int width = kFields ? highest : widths[index];
      codes |= (field() & ((1u << width) - 1)) << (Words{} + low);
      low += width;
    }
    advance();
    return kFields ? meanings.integers(codes) : meanings[codes];
  }
};

template <bool kSimple>  // Of at most 4 bits, which lie in one word.
struct Downwards {
  const std::byte* at;
  const int64_t to_next;
  const Words shift;
  const Meanings meanings;
  explicit Downwards(const Run& run)
      : at(run.codes),
        to_next(run.next_words ? run.next_words - at : 0),
        shift(Words{} + run.shift),
        meanings(run) {}
  Floats next() {
    Words codes = vector_at<Words>(at) >> shift;
    if (!kSimple && to_next) codes |= vector_at<Words>(at + to_next) << (32 - shift);
    at += sizeof codes;
    return kSimple ? meanings.first[codes] : meanings[codes & ((1u << meanings.bits) - 1)];
  }
};

// Each operation rounds, as torch's do.
template <typename Reader, Scales kScales>
__attribute__((flatten)) void decode(const Run& run) {
  constexpr bool kEach = kScales >= Scales::kEachWithZero;
  constexpr bool kAll = kScales == Scales::kRunsWithAll || kScales == Scales::kEachWithAll;
  Reader reader(run);
  const float *const scale = run.scale, *const zero = run.zero, *const bias = run.bias;
  const float times = run.times, plus = run.plus;
  const bool divides = run.divides;
  const int64_t ahead = run.ahead, begin = run.in_group, end = begin + run.count;
  const int shift = run.group_shift;
  float* target = run.values;
#pragma GCC unroll 2
  for (int64_t index = begin; index < end; index += kLanes, target += kLanes) {
    const auto term = [&](const float* grid) {
      if constexpr (kEach)
        return vector_at<Floats>(grid + index);
      else
        return grid[index >> shift];
    };
    if constexpr (!__is_base_of(Cycle, Reader)) prefetch(reader.at, ahead);
    Floats values = reader.next();
    if constexpr (kAll) {
      if (zero) values -= term(zero);
      if (scale) values = divides ? values / term(scale) : values * term(scale);
      values *= times;
      if (bias) values += term(bias);
      values += plus;
    } else if constexpr (kScales != Scales::kNone) {
      if constexpr (kEach) values -= term(zero);
      values *= term(scale);
      if constexpr (kScales == Scales::kRunsWithBias) values += term(bias);
    }
    put(target, values);
  }
}

template <typename Reader, Scales... kChoices>
Loops::Decode one_of(Scales scales) {
  Loops::Decode found = nullptr;
  ((found = scales == kChoices ? decode<Reader, kChoices> : found), ...);
  return found;
}

template <Scales... kChoices>
void decode_downwards(const Run& run) {
  const bool is_simple = run.bits <= 4 && !run.next_words;
  (is_simple ? decode<Downwards<true>, kChoices...> : decode<Downwards<false>, kChoices...>)(run);
}

template <Scales kScales>
void decode_fields(const Run& run) {
  const int fields = run.has_table ? 0 : run.fields;
  (fields == 1   ? decode<Fields<1>, kScales>
   : fields == 2 ? decode<Fields<2>, kScales>
                 : decode<Fields<0>, kScales>)(run);
}

Loops::Decode find(Codes codes, Element element, Scales scales) {
  using enum Scales;
  switch (codes) {
    case Codes::kStream:
      return one_of<Stream, kNone, kRuns, kRunsWithAll, kEachWithZero>(scales);
    case Codes::kNibbles:
      return one_of<Nibbles, kNone, kRuns, kRunsWithBias>(scales);
    case Codes::kFields:
      return scales == kNone           ? decode_fields<kNone>
             : scales == kRuns         ? decode_fields<kRuns>
             : scales == kRunsWithBias ? decode_fields<kRunsWithBias>
                                       : nullptr;
    case Codes::kDownwards:
      return scales == kNone           ? decode_downwards<kNone>
             : scales == kEachWithZero ? decode_downwards<kEachWithZero>
                                       : nullptr;
    case Codes::kSpaced:
      return element == Element::kFloat32    ? one_of<Spaced<Float32>, kNone>(scales)
             : element == Element::kBFloat16 ? one_of<Spaced<BFloat16>, kNone>(scales)
                                             : one_of<Spaced<Float16>, kNone>(scales);
    default:
      break;
  }
  switch (element) {
    case Element::kFloat16:
      return one_of<FloatsOf<Float16>, kNone>(scales);
    case Element::kBFloat16:
      return one_of<FloatsOf<BFloat16>, kNone>(scales);
    case Element::kE5M2:
      return one_of<FloatsOf<E5M2>, kNone>(scales);
    case Element::kE4M3:
      return one_of<FloatsOf<E4M3>, kNone, kRuns>(scales);
    default:
      return one_of<FloatsOf<Float32>, kNone, kRuns, kRunsWithBias, kRunsWithAll, kEachWithZero,
                    kEachWithAll>(scales);
  }
}

void pick(const float* table, int64_t size, const int32_t* indices, int64_t count, float* values) {
  for (int64_t index = 0; index < count; index += kLanes)
    put(values + index, picked(table, size, vector_at<Words>(indices + index)));
}

SHARDLOAD_INLINE Floats noted(const float* values, Words& largest) {
  const Floats vector = vector_at<Floats>(values);
  largest = larger(largest, Words(vector) & kMagnitude);
  return vector;
}

// The upper halves are bfloat16.
SHARDLOAD_INLINE Words rounded(Floats values) {
  const Words bits = Words(values);
  return bits + 0x7fff + (bits >> 16 & 1);
}

template <typename To>
SHARDLOAD_INLINE void put_two(std::byte* target, Floats first, Floats second) {
  if constexpr (__is_same(To, Float32))
    put(target, first), put(target + sizeof first, second);
  else if constexpr (__is_same(To, BFloat16))
    put(target, upper_halves(rounded(first), rounded(second)));
  else
    put(target, float16_of(first, second));
}

template <typename To>
uint32_t narrow_to(const Tile& tile, std::byte* target, int64_t target_stride) {
  constexpr int64_t kSize = sizeof(typename To::Bits);
  const int64_t columns = tile.columns, below = tile.rows * target_stride;
  Words largest = {}, other = {};
  for (int64_t row = 0; row < tile.rows; ++row, target += target_stride) {
    const float* values = tile.values + row * tile.stride;
    int64_t at = 0;
    for (; at + 2 * kLanes <= columns; at += 2 * kLanes) {
      prefetch(target + at * kSize, below);  // It arrives while that tile is decoded.
      put_two<To>(target + at * kSize, noted(values + at, largest),
                  noted(values + at + kLanes, other));
    }
    if (at == columns) continue;
    std::byte rest[2 * kLanes * kSize];
    put_two<To>(rest, noted(values + at, largest),
                at + kLanes < columns ? noted(values + at + kLanes, other) : Floats{});
    __builtin_memcpy(target + at * kSize, rest, (columns - at) * kSize);
  }
  return largest_of(larger(largest, other));
}

// Two 16-bit values of a column make one word, so a square of words is all that is transposed.
template <typename To>
uint32_t narrow_turned_to(const Tile& tile, std::byte* target, int64_t target_stride,
                          bool past_cache) {
  constexpr int64_t kSize = sizeof(typename To::Bits), kRows = kLanes * 4 / kSize;
  const auto [values, stride, rows, columns] = tile;
  Words largest = {};
  for (int64_t left = 0; left < columns; left += kLanes) {
    for (int64_t top = 0; top < rows; top += kRows) {
      Words square[kLanes];
      const float* from = values + top * stride + left;
#pragma GCC unroll 16
      for (int index = 0; index < kLanes; ++index) {
        const Floats first = noted(from, largest);
        if constexpr (kSize == 4)
          square[index] = Words(first);
        else if constexpr (__is_same(To, BFloat16))
          square[index] =
              rounded(first) >> 16 | (rounded(noted(from + stride, largest)) & ~0xffffu);
        else
          square[index] = float16_pairs(first, noted(from + stride, largest));
        from += stride * 4 / kSize;
      }
      transpose(square);
      std::byte* to = target + left * target_stride + top * kSize;
      if (left + kLanes <= columns && top + kRows <= rows) [[likely]] {
#pragma GCC unroll 16
        for (int index = 0; index < kLanes; ++index, to += target_stride)
          past_cache ? put_past_cache(to, square[index]) : put(to, square[index]);
      } else {
        Words rest[kLanes];
#pragma GCC unroll 16
        for (int index = 0; index < kLanes; ++index) rest[index] = square[index];
        for (int index = 0; index < kLanes && left + index < columns; ++index, to += target_stride)
          __builtin_memcpy(to, &rest[index], (rows - top < kRows ? rows - top : kRows) * kSize);
      }
    }
  }
  return largest_of(largest);
}

uint32_t narrow(const Tile& tile, Element to, std::byte* target, int64_t stride) {
  return (to == Element::kBFloat16  ? narrow_to<BFloat16>
          : to == Element::kFloat16 ? narrow_to<Float16>
                                    : narrow_to<Float32>)(tile, target, stride);
}

uint32_t narrow_turned(const Tile& tile, Element to, std::byte* target, int64_t stride,
                       bool past_cache) {
  return (to == Element::kBFloat16  ? narrow_turned_to<BFloat16>
          : to == Element::kFloat16 ? narrow_turned_to<Float16>
                                    : narrow_turned_to<Float32>)(tile, target, stride, past_cache);
}

void add_dots(const Tile& tile, const float* inputs, float* outputs) {
  const auto [values, stride, rows, columns] = tile;
  Floats even[kDotRows] = {}, odd[kDotRows] = {};
  const auto add = [&](Floats* sums, int64_t at) {
    const Floats input = vector_at<Floats>(inputs + at);
#pragma GCC unroll 4
    for (int row = 0; row < kDotRows; ++row)
      sums[row] = multiply_add(vector_at<Floats>(values + row * stride + at), input, sums[row]);
  };
  int64_t at = 0;
  for (; at + kLanes < columns; at += 2 * kLanes) add(even, at), add(odd, at + kLanes);
  if (at < columns) add(even, at);
#pragma GCC unroll 4
  for (int row = 0; row < kDotRows; ++row) {
    if (row < rows) outputs[row] += sum_of(even[row] + odd[row]);
  }
}

void add_rows(const Tile& tile, const float* inputs, float* outputs) {
  const auto [values, stride, rows, columns] = tile;
  Floats factors[kDotRows];
  for (int row = 0; row < kDotRows; ++row) factors[row] = (row < rows ? inputs[row] : 0) - Floats{};
  for (int64_t at = 0; at < columns; at += kLanes) {
    Floats sum = vector_at<Floats>(outputs + at);
#pragma GCC unroll 4
    for (int row = 0; row < kDotRows; ++row)
      sum = multiply_add(vector_at<Floats>(values + row * stride + at), factors[row], sum);
    put(outputs + at, sum);
  }
}

constexpr Loops named(const char* name) {
  return {name, kLanes, find, pick, narrow, narrow_turned, add_dots, add_rows};
}

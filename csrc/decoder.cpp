#include "decoder.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace shardload {
namespace {

std::vector<const Loops*> find_loops() {
  std::vector<const Loops*> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq"))
      found.push_back(&kAvx512Loops);
    found.push_back(&kAvx2Loops);
  }
#endif
  found.push_back(&kPortableLoops);
  return found;
}

const std::vector<const Loops*>& all_loops() {
  static const std::vector<const Loops*> all = find_loops();
  return all;
}

std::atomic<size_t> loops_left_out = 0;

int64_t rounded_up(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

// Many CPUs divide 32 bits several times as fast.
int64_t divided(int64_t row, int64_t size) {
  return size == 1 ? row : static_cast<uint32_t>(row) / static_cast<uint32_t>(size);
}

// Aligned, with room for the lanes that overhang either end.
template <typename Item>
Item* room(std::vector<Item>& items, int64_t count) {
  constexpr int64_t kMargin = 128;
  if (std::ssize(items) < count + 3 * kMargin) items.resize(count + 3 * kMargin);
  return items.data() + kMargin + -reinterpret_cast<uintptr_t>(items.data()) % 64 / sizeof(Item);
}

// The widest whose vectors find their codes in one window, and if possible have one scale.
const Loops* loops_for(const Decoder& decoder, const Area& area,
                       std::span<const Loops* const> usable) {
  for (const Loops* loops : usable) {
    const bool is_short = area.columns <= 8 || (decoder.has_grids() && decoder.block_columns == 8);
    if (loops->lanes > 8 && is_short) continue;
    const Coding* coding = decoder.coding.get();
    if (!coding || decoder.downwards || !coding->cycle(loops->lanes).windows.empty()) return loops;
  }
  return usable.front();
}

}  // namespace

void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

std::span<const Loops* const> usable_loops() {
  return std::span(all_loops()).subspan(loops_left_out);
}

void use_loops(std::string_view name) {
  const auto found = std::ranges::find(all_loops(), name, &Loops::name);
  require(found != all_loops().end(), "this CPU lacks that instruction set");
  loops_left_out = found - all_loops().begin();
}

void Decoder::check() const {
  const auto is_size = [](int64_t size) { return 0 < size && size < kLargestSize; };
  const bool has_floats = is_known(element) && element != Element::kByte;
  bool fits = 0 <= source && source < kMostSources && is_size(block_rows) &&
              is_size(block_columns) && is_size(flat_width + 1) && depth() <= kDeepestGrid &&
              (order == Order::kNone || (is_size(groups) && !flat_width));
  if (coding) {
    fits = fits && element == Element::kByte &&
           (!downwards || (coding->fields.size() == 1 && coding->period_bytes % 4 == 0));
  } else {
    fits = fits && has_floats && element != Element::kFloat64 && !downwards &&
           is_size(float_step) && 0 <= float_byte &&
           float_byte <= float_step - element_size(element) &&
           (float_step == 1 || element_size(element) > 1);
  }
  for (const auto& grid : grids) fits = fits && (!grid || grid->order == Order::kNone);
  require(fits, "a decoder is malformed");
}

int Decoder::depth() const {
  int deepest = 0;
  for (const auto& grid : grids) deepest = std::max(deepest, grid ? grid->depth() + 1 : 0);
  return deepest;
}

Area Decoder::touched(const Area& area) const {
  const int64_t last_row = area.row + area.rows - 1, last_column = area.column + area.columns - 1;
  if (flat_width) {
    const int64_t first = (area.row * flat_width + area.column) / block_columns;
    return {0, first, 1, (last_row * flat_width + last_column) / block_columns + 1 - first};
  }
  const int64_t row = divided(area.row, block_rows), column = area.column / block_columns;
  Area part{row, column, divided(last_row, block_rows) + 1 - row,
            last_column / block_columns + 1 - column};
  if (order == Order::kOfRows) part.row = 0, part.rows = groups;
  if (order == Order::kOfColumns) part.column = 0, part.columns = groups;
  return part;
}

bool Decoder::finds(const Area& area, const Sources& sources) const {
  const Stored& stored = sources[source];
  // A last period may end early, where a row's codes do.
  const auto before_last = [&](int64_t first, int64_t count) {
    const int64_t period = coding->period_values;
    return ((first + count - 1) / period - first / period) * coding->period_bytes;
  };
  const bool fits =
      downwards
          ? 4 * stored.rows > before_last(area.row, area.rows) && stored.run == 4 * area.columns
      : coding ? stored.rows == area.rows && stored.run > before_last(area.column, area.columns)
               : stored.rows == area.rows && stored.run == float_step * area.columns;
  return fits && std::ranges::all_of(grids, [&](const auto& grid) {
           return !grid || grid->finds(touched(area), sources);
         });
}

bool Decoder::keeps_rows_of(int stored) const {
  const auto reads = [&](const auto& self, const Decoder& decoder) -> bool {
    return decoder.source == stored || std::ranges::any_of(decoder.grids, [&](auto& grid) {
             return grid && self(self, *grid);
           });
  };
  const bool has_own_rows = block_rows == 1 && !flat_width && !downwards && order != Order::kOfRows;
  return std::ranges::all_of(grids, [&](const auto& grid) {
    return !grid || !reads(reads, *grid) ||
           (has_own_rows && !grid->downwards && grid->keeps_rows_of(stored));
  });
}

struct Reader::Scratch {
  std::vector<float> grids[kDeepestGrid][3], spread[3], tile;
  std::vector<int32_t> indices;
  std::vector<std::byte> edges[2];

  static Scratch& of_this_thread() {
    thread_local Scratch scratch;
    return scratch;
  }
};

// Points a run at the codes of each row in turn. The run begins at column `first`.
class Reader::CodeRows {
 public:
  CodeRows(Reader& reader, const Decoder& decoder, const Area& held, int64_t first, int64_t lanes,
           int64_t ahead, Run& run)
      : coding_(decoder.coding.get()),
        stored_(reader.sources_[decoder.source]),
        edges_(reader.scratch_.edges),
        size_((stored_.rows - 1) * stored_.stride + stored_.run),
        top_(held.row) {
    run.ahead = ahead * stored_.stride, run.element = decoder.element;
    if (!coding_) {
      run.step = decoder.float_step;
      kind = run.step == element_size(run.element) ? Codes::kFloats : Codes::kSpaced;
      begin_ = (first - held.column) * run.step + decoder.float_byte, bytes_ = run.count * run.step;
      return;
    }
    const Coding& coding = *coding_;
    run.fields = coding.widths.size(), run.widths = coding.widths.data(), run.bits = coding.bits;
    run.flip = coding.flip, run.offset = coding.offset;
    run.meanings = coding.meanings.data(), run.has_table = coding.has_table;
    if (decoder.downwards) {
      kind = Codes::kDownwards;
      begin_ = 4 * (first - held.column), bytes_ = 4 * run.count;
      top_ = divided(held.row, coding.period_values);
      run.ahead = (ahead * coding.bits / 32 + 1) * stored_.stride;
      return;
    }
    const WindowCycle& cycle = coding.cycle(lanes);
    is_singly = cycle.windows.empty();
    const int64_t values = is_singly ? coding.period_values : cycle.values;
    run.step = is_singly ? coding.period_bytes : cycle.bytes;
    skipped = first % values;
    begin_ = first / values * run.step - held.column / coding.period_values * coding.period_bytes;
    bytes_ = (skipped + run.count + values - 1) / values * run.step + kWindowBytes;
    if (is_singly) return;
    run.first_window = cycle.windows.data(),
    run.end_window = run.first_window + cycle.windows.size();
    run.window = run.first_window + skipped / lanes * run.fields;
    kind = run.fields > 1 || run.bits > 4 ? Codes::kFields
           : cycle.windows.size() == 1    ? Codes::kStream
                                          : Codes::kNibbles;
  }

  void point(int64_t row, Run& run) const {
    if (kind != Codes::kDownwards) {
      run.codes = bytes_of(row - top_, 0);
      return;
    }
    const int64_t period = divided(row, coding_->period_values);
    const int position = coding_->fields[0].second[row - period * coding_->period_values];
    const int64_t word = (period - top_) * (coding_->period_bytes / 4) + position / 32;
    run.codes = bytes_of(word, 0), run.shift = position % 32;
    run.next_words = run.shift + run.bits > 32 ? bytes_of(word + 1, 1) : nullptr;
  }

  Codes kind = Codes::kFields;
  bool is_singly = false;
  int64_t skipped = 0;  // The values between `run.codes` and the run.

 private:
  // Vectors overhang a row. Where they would leave the tensor, they read a copy among zeros.
  const std::byte* bytes_of(int64_t row, int edge) const {
    const int64_t at = (row - stored_.first) * stored_.stride + begin_;
    if (0 <= at && at + bytes_ <= size_) [[likely]]
      return stored_.data + at;
    std::byte* copy = room(edges_[edge], bytes_);
    std::memset(copy, 0, bytes_);
    const int64_t from = std::max<int64_t>(at, 0), to = std::min(at + bytes_, size_);
    if (from < to) std::memcpy(copy + (from - at), stored_.data + from, to - from);
    return copy;
  }

  const Coding* const coding_;
  const Stored& stored_;
  std::vector<std::byte>* const edges_;
  const int64_t size_;
  int64_t top_, begin_, bytes_;
};

// The same for the grids. Unless each vector has one group or each value its own, the groups'
// values are first spread over the columns.
class Reader::ScaleRows {
 public:
  ScaleRows(Reader& reader, const Decoder& decoder, const Grids& grids, int64_t first, int64_t last,
            const Loops& loops, Run& run)
      : reader_(reader), decoder_(decoder), grids_(grids), loops_(loops), first_(first) {
    run.times = decoder.times, run.divides = decoder.divides;
    run.plus = decoder.plus ? decoder.plus : -0.f;  // Adding +0 would change the sign of a zero.
    const bool has_more = decoder.times != 1 || decoder.plus || decoder.divides;
    if (!decoder.has_grids()) {
      kind = has_more ? Scales::kRunsWithAll : Scales::kNone;
      return;
    }
    const int64_t size = decoder.block_columns;
    const bool is_regular = !decoder.flat_width && decoder.order != Decoder::Order::kOfColumns;
    const auto& [scale, zero, bias] = decoder.grids;
    column_ = first / size - grids.area.column;
    if (is_regular && (first / size == last / size ||
                       (size >= loops.lanes && std::has_single_bit<uint64_t>(size)))) {
      run.in_group = first % size;
      run.group_shift = first / size == last / size ? 62 : std::countr_zero<uint64_t>(size);
      kind = has_more || zero || !scale ? Scales::kRunsWithAll
             : bias                     ? Scales::kRunsWithBias
                                        : Scales::kRuns;
      return;
    }
    kind = scale && zero && !bias && !has_more ? Scales::kEachWithZero : Scales::kEachWithAll;
    if (decoder.order == Decoder::Order::kOfColumns)
      indices_ = reader.order_ + (first - reader.held_.column), column_ = 0, size_ = decoder.groups;
    else if (size > 1 && is_regular)
      list_groups(first % size, run.count);
  }

  void point(int64_t row, Run& run) {
    if (!decoder_.has_grids()) return;
    int64_t own = 0;
    if (decoder_.flat_width) {
      const int64_t position = row * decoder_.flat_width + first_;
      column_ = position / decoder_.block_columns - grids_.area.column;
      list_groups(position % decoder_.block_columns, run.count);
    } else {
      own = decoder_.order == Decoder::Order::kOfRows
                ? reader_.order_[row - reader_.held_.row]
                : divided(row, decoder_.block_rows) - grids_.area.row;
      if (std::exchange(row_, own) == own) return;
    }
    const float** const terms[] = {&run.scale, &run.zero, &run.bias};
    for (int index = 0; index < 3; ++index) {
      if (!grids_.values[index]) continue;
      *terms[index] = grids_.values[index] + own * grids_.stride + column_;
      if (!indices_) continue;
      float* spread = room(reader_.scratch_.spread[index], run.count);
      loops_.pick(*terms[index], size_, indices_, run.count, spread);
      *terms[index] = spread;
    }
  }

  Scales kind;

 private:
  void list_groups(int64_t skipped, int64_t count) {
    int32_t* indices = room(reader_.scratch_.indices, count);
    const int64_t size = decoder_.block_columns;
    size_ = 0, indices_ = indices;
    for (int64_t at = 0, end = size - skipped; at < count; at = end, end += size)
      std::fill(indices + at, indices + std::min(end, count), size_++);
  }

  Reader& reader_;
  const Decoder& decoder_;
  const Grids& grids_;
  const Loops& loops_;
  const int64_t first_;
  int64_t column_ = 0, row_ = -1, size_ = 0;
  const int32_t* indices_ = nullptr;
};

Reader::Reader(const Decoder& decoder, const Area& held, const Sources& sources,
               const int32_t* order)
    : decoder_(decoder),
      held_(held),
      sources_(sources),
      order_(order),
      loops_(usable_loops()),
      scratch_(Scratch::of_this_thread()) {}

void Reader::begin_band(const Area& band) { grids_ = grids_of(decoder_, band, held_, 0); }

Tile Reader::tile(const Area& area, int64_t height, int64_t ahead) {
  const int64_t width = rounded_up(area.columns, kMostLanes), stride = width + kMostLanes;
  float* values = room(scratch_.tile, height * stride);
  decode(decoder_, area, held_, grids_, ahead, values, stride);
  for (int64_t row = 0; row < area.rows && width > area.columns; ++row)
    std::fill(values + row * stride + area.columns, values + row * stride + width, 0.f);
  std::fill(values + area.rows * stride, values + height * stride, 0.f);
  return {values, stride, area.rows, area.columns};
}

void Reader::read_aligned(const Area& area, int64_t ahead, float* values, int64_t stride) {
  decode(decoder_, area, held_, grids_, ahead, values, stride);
}

Reader::Grids Reader::grids_of(const Decoder& decoder, const Area& area, const Area& held,
                               int depth) {
  if (!decoder.has_grids()) return {};
  Grids grids{decoder.touched(area), 0, {}};
  grids.stride = rounded_up(grids.area.columns, kMostLanes) + kMostLanes;
  const Area held_grids = decoder.touched(held);
  for (int index = 0; index < 3; ++index) {
    if (!decoder.grids[index]) continue;
    const Decoder& grid = *decoder.grids[index];
    grids.values[index] = room(scratch_.grids[depth][index], grids.area.rows * grids.stride);
    decode(grid, grids.area, held_grids, grids_of(grid, grids.area, held_grids, depth + 1),
           grids.area.rows, grids.values[index], grids.stride);
  }
  return grids;
}

void Reader::decode(const Decoder& decoder, const Area& area, const Area& held, const Grids& grids,
                    int64_t ahead, float* values, int64_t stride) {
  const Loops& loops = *loops_for(decoder, area, loops_);
  const int64_t first = area.column & -loops.lanes, end = area.column + area.columns;
  Run run{};
  run.count = (end - first + loops.lanes - 1) & -loops.lanes;
  const CodeRows codes(*this, decoder, held, first, loops.lanes, ahead, run);
  ScaleRows scales(*this, decoder, grids, first, end - 1, loops, run);
  Loops::Decode loop = codes.is_singly ? nullptr : loops.find(codes.kind, run.element, scales.kind);
  Loops::Decode second = nullptr;
  if (!loop) {
    loop = loops.find(codes.kind, run.element, Scales::kNone);
    second = loops.find(Codes::kFloats, Element::kFloat32, scales.kind);
  }
  values -= area.column - first;
  for (int64_t row = 0; row < area.rows; ++row) {
    run.values = values + row * stride;
    codes.point(area.row + row, run);
    scales.point(area.row + row, run);
    if (codes.is_singly)
      decoder.coding->decode_singly(run.codes, codes.skipped, run.count, run.values);
    else
      loop(run);
    if (!second) continue;
    run.codes = reinterpret_cast<const std::byte*>(run.values);
    second(run);
  }
}

}  // namespace shardload

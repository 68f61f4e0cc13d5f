#include "formula.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <system_error>
#include <thread>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardload {
namespace {

constexpr int64_t kLargestSize = int64_t{1} << 31;  // Products of two sizes then fit.
constexpr int64_t kValuesForAThread = 1 << 18;  // With fewer, its start costs more than it saves.
constexpr int64_t kTileColumns = 1024;
constexpr int64_t kBandRows = 64;  // Transposed together, so that whole cache lines are written.

void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

template <typename From>
SHARDLOAD_VECTORISED void widen(const std::byte* __restrict codes, float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) values[i] = From::widen(load<typename From::Bits>(codes, i));
}

#ifdef __x86_64__
// Faster than the compiler's loop, which does not know that the CPU widens float16.
__attribute__((target("avx2,f16c"))) void widen_e4m3(const std::byte* codes, float* values,
                                                     int64_t count) {
  int64_t i = 0;
  for (; i + 16 <= count; i += 16) {
    // The fields move to their places in a float16, whose exponent has a bias that is 8 larger.
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes + i));
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(bytes), 7);
    const __m256i largest = _mm256_set1_epi16(0x3f80);
    const __m256i nans = _mm256_cmpeq_epi16(shifted & largest, largest);
    const __m256i halves = (shifted & _mm256_set1_epi16(~0x4000)) | nans;
    _mm256_storeu_ps(values + i, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * 256.f);
    _mm256_storeu_ps(values + i + 8, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * 256.f);
  }
  if (i < count) widen<E4M3>(codes + i, values + i, count - i);
}
#endif

// A row of each grid. Subtracting 0 and adding -0 change no value, not even the sign of a zero.
struct Scales {
  const float *scale, *zero, *bias;
  float times;
};

SHARDLOAD_INLINE void scale_run(float* values, int64_t count, const Scales& grids, int64_t group) {
  const float minus = grids.zero ? grids.zero[group] : 0.f, scale = grids.scale[group];
  const float plus = grids.bias ? grids.bias[group] : -0.f, times = grids.times;
  // Unrolled before it is vectorised, a group of 16 would take four times as long as one of 32.
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) values[i] = (values[i] - minus) * scale * times + plus;
}

template <int64_t kSize>
SHARDLOAD_INLINE int64_t scale_whole_groups(float* values, int64_t count, const Scales& grids,
                                            int64_t group) {
  for (int64_t n = 0; n < count / kSize; ++n)
    scale_run(values + n * kSize, kSize, grids, group + n);
  return count / kSize;
}

// The first value is in `group`, which has `first` values left.
SHARDLOAD_VECTORISED void scale_groups(float* __restrict values, int64_t count, int64_t first,
                                       int64_t size, const Scales grids, int64_t group) {
  int64_t begin = std::min(count, first);
  scale_run(values, begin, grids, group++);
  // For short groups, a loop of unknown length would cost more than the arithmetic.
  float* rest = values + begin;
  const int64_t whole = size == 1    ? scale_whole_groups<1>(rest, count - begin, grids, group)
                        : size == 8  ? scale_whole_groups<8>(rest, count - begin, grids, group)
                        : size == 16 ? scale_whole_groups<16>(rest, count - begin, grids, group)
                        : size == 32 ? scale_whole_groups<32>(rest, count - begin, grids, group)
                                     : 0;
  for (begin += whole * size, group += whole; begin < count; begin += size, ++group)
    scale_run(values + begin, std::min(size, count - begin), grids, group);
}

void scale_in_order(float* __restrict values, int64_t count, const int32_t* order,
                    const Scales grids) {
  for (int64_t i = 0; i < count; ++i) scale_run(values + i, 1, grids, order[i]);
}

template <typename To>
SHARDLOAD_VECTORISED uint32_t narrow(const float* values, std::byte* __restrict target,
                                     int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    store(target, i, To::narrow(values[i]));
    largest = std::max(largest, to_bits(values[i]) & kMagnitude);
  }
  return largest;
}

uint32_t narrow(Element to, const float* values, std::byte* target, int64_t count) {
  if (to == Element::kBFloat16) return narrow<BFloat16>(values, target, count);
  if (to == Element::kFloat16) return narrow<Float16>(values, target, count);
  return narrow<Float32>(values, target, count);
}

void write(const Block& block, int64_t row, int64_t column, const float* values, int64_t count,
           Extremes& out_of_range) {
  std::byte* target = block.target + row * block.target_stride + column * element_size(block.to);
  if (!is_ordinary(Element::kFloat32, narrow(block.to, values, target, count)))
    out_of_range.add(Element::kFloat32, reinterpret_cast<const std::byte*>(values), count);
}

template <typename Bits>
void transpose(const std::byte* matrix, int64_t rows, int64_t columns, int64_t stride,
               std::byte* target, int64_t target_stride) {
  for (int64_t column = 0; column < columns; ++column) {
    for (int64_t row = 0; row < rows; ++row)
      store(target + column * target_stride, row, load<Bits>(matrix + row * stride, column));
  }
}

}  // namespace

Formula::Formula(int64_t rows, int64_t columns) : rows_(rows), columns_(columns) {
  require(0 < std::min(rows, columns) && std::max(rows, columns) < kLargestSize,
          "a formula's matrix is empty or too large");
}

void Formula::set_coding(const Coding& coding, int64_t skipped) {
  require(0 <= skipped && skipped < kLargestSize, "a formula's coding is malformed");
  coding_ = coding, skipped_ = skipped;
}

void Formula::set_grids(Groups rows, Groups columns, Floats scale, Floats zero, Floats bias,
                        Floats order, float times) {
  for (const Groups& groups : {rows, columns})
    require(0 <= groups.skipped && groups.skipped < groups.size && groups.size < kLargestSize,
            "a formula's groups are malformed");
  const int64_t height = rows.of(rows_ - 1) + 1;
  const int64_t width = order.empty() ? columns.of(columns_ - 1) + 1 : scale.size() / height;
  const size_t size = height * width;
  require(scale.size() == size && (zero.empty() || zero.size() == size) &&
              (bias.empty() || bias.size() == size),
          "a formula's grids do not fit its matrix");
  const auto is_group = [&](double group) { return 0 <= group && group < width; };
  require(order.empty() || (std::ssize(order) == columns_ && width < kLargestSize &&
                            std::ranges::all_of(order, is_group)),
          "a formula's columns name groups that it lacks");
  row_groups_ = rows, column_groups_ = columns, grid_width_ = width, times_ = times;
  order_.assign(order.begin(), order.end());
  scale_.assign(scale.begin(), scale.end());
  zero_.assign(zero.begin(), zero.end());
  bias_.assign(bias.begin(), bias.end());
}

void Formula::add_product(Floats up, Floats down, float alpha) {
  const int64_t rank = up.size() / rows_;
  require(rank > 0 && std::ssize(up) == rows_ * rank && std::ssize(down) == rank * columns_,
          "a formula's factors do not fit its matrix");
  products_.emplace_back(up, down, rank, alpha);
}

void Formula::set_lengths(Floats lengths, int64_t first, int64_t count) {
  require(!products_.empty() && std::ssize(lengths) == rows_ && 0 <= first && 0 < count &&
              count <= columns_ - first,
          "a formula's lengths do not fit its matrix");
  lengths_.assign(lengths.begin(), lengths.end());
  first_kept_ = first, kept_ = count;
}

bool Formula::converts(Element from, int64_t run, Element to) const {
  const bool is_float = is_known(from) && from != Element::kByte && from != Element::kFloat64;
  return (coding_ ? from == Element::kByte && run > 0 : is_float && run == columns_) &&
         (to == Element::kFloat16 || to == Element::kBFloat16 || to == Element::kFloat32);
}

void Formula::decode(const Block& block, int64_t row, int64_t column, float* values,
                     int64_t count) const {
  const Element from = block.from;
  const std::byte* codes = block.source + row * block.source_stride;
  if (coding_) return coding_->decode({codes, codes + block.run}, skipped_ + column, count, values);
  codes += column * element_size(from);
#ifdef __x86_64__
  if (from == Element::kE4M3 && __builtin_cpu_supports("avx2"))
    return widen_e4m3(codes, values, count);
#endif
  with_type(from, [&]<typename From>(From) { widen<From>(codes, values, count); });
}

void Formula::rescale(float* values, int64_t row, int64_t column, int64_t count) const {
  const int64_t at = row_groups_.of(row) * grid_width_;
  const Scales grids{&scale_[at], zero_.empty() ? nullptr : &zero_[at],
                     bias_.empty() ? nullptr : &bias_[at], times_};
  if (!order_.empty()) return scale_in_order(values, count, &order_[column], grids);
  const Groups& groups = column_groups_;
  const int64_t first = groups.size - (column + groups.skipped) % groups.size;
  scale_groups(values, count, first, groups.size, grids, groups.of(column));
}

void Formula::apply(const Block& block, Extremes& out_of_range) const {
  if (!products_.empty()) return apply_products(block, out_of_range);
  alignas(64) float values[kTileColumns];
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t left = 0; left < columns_; left += kTileColumns) {
      const int64_t count = std::min(kTileColumns, columns_ - left);
      decode(block, row, left, values, count);
      if (!scale_.empty()) rescale(values, block.row + row, left, count);
      write(block, row, left, values, count, out_of_range);
    }
  }
}

void Formula::apply_products(const Block& block, Extremes& out_of_range) const {
  // Rows that get a length are held whole until it is known. Others leave a tile at a time.
  const bool holds_rows = !lengths_.empty();
  const int64_t tiles = holds_rows ? (columns_ + kUpdateColumns - 1) / kUpdateColumns : 1;
  const int64_t stride = tiles * kUpdateColumns + 16;  // Padded against cache conflicts.
  thread_local std::vector<float> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), kUpdateRows * stride + 16));
  float* held = scratch.data() + -reinterpret_cast<uintptr_t>(scratch.data()) % 64 / sizeof(float);
  for (int64_t top = 0; top < block.rows; top += kUpdateRows) {
    const int64_t rows = std::min(kUpdateRows, block.rows - top);
    for (int64_t left = 0; left < columns_; left += kUpdateColumns) {
      const int64_t count = std::min(kUpdateColumns, columns_ - left);
      float* tile = held + holds_rows * left;
      for (int64_t row = 0; row < rows; ++row) {
        decode(block, top + row, left, tile + row * stride, count);
        if (!scale_.empty()) rescale(tile + row * stride, block.row + top + row, left, count);
      }
      for (const Product& product : products_)
        product.add_to(tile, stride, block.row + top, left, count);
      for (int64_t row = 0; row < rows && !holds_rows; ++row)
        write(block, top + row, left, tile + row * stride, count, out_of_range);
    }
    for (int64_t row = 0; row < rows && holds_rows; ++row) {
      float* values = held + row * stride;
      const float length = std::sqrt(sum_of_squares(values, columns_));
      multiply(values + first_kept_, kept_, lengths_[block.row + top + row] / length);
      write(block, top + row, 0, values + first_kept_, kept_, out_of_range);
    }
  }
}

Extremes Formula::apply_now(const Block& block, bool transposed, int64_t threads) const {
  threads = std::max<int64_t>(1, std::min(threads, block.rows * columns_ / kValuesForAThread));
  const int64_t size = element_size(block.to), height = transposed ? kBandRows : block.rows;
  const int64_t band_stride = columns_ * size + 64;  // Padded against cache conflicts.
  std::vector<std::byte> bands(transposed * threads * kBandRows * band_stride);
  std::vector<Extremes> found(threads);
  const auto do_share = [&](int64_t share) {
    const int64_t end = block.rows * (share + 1) / threads;
    for (int64_t first = block.rows * share / threads; first < end; first += height) {
      Block part = block;
      part.source += first * block.source_stride;
      part.row += first, part.rows = std::min(height, end - first);
      if (transposed) part.target_stride = band_stride;
      part.target = transposed ? &bands[share * kBandRows * band_stride]
                               : block.target + first * block.target_stride;
      apply(part, found[share]);
      if (transposed)
        (size == 2 ? transpose<uint16_t>
                   : transpose<uint32_t>)(part.target, part.rows, columns(), band_stride,
                                          block.target + first * size, block.target_stride);
    }
  };
  {
    std::vector<std::jthread> helpers;
    for (int64_t share = 1; share < threads; ++share) {
      try {
        helpers.emplace_back(do_share, share);
      } catch (const std::system_error&) {  // The process may not have more threads.
        do_share(share);
      }
    }
    do_share(0);
  }
  Extremes all;
  for (const Extremes& some : found) {
    all.largest = std::max(all.largest, some.largest);
    all.has_nan |= some.has_nan, all.has_infinity |= some.has_infinity;
  }
  return all;
}

}  // namespace shardload

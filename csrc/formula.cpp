#include "formula.hpp"

#include <algorithm>
#include <stdexcept>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "products.hpp"

namespace shardload {
namespace {

constexpr int64_t kLargestSize = int64_t{1} << 31;  // Products of two sizes then fit.

void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

int64_t panels_of(int64_t columns) { return (columns + kPanelColumns - 1) / kPanelColumns; }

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

SHARDLOAD_VECTORISED void widen_bytes(const std::byte* __restrict codes, float* values,
                                      int64_t count, int flip, int offset) {
  for (int64_t i = 0; i < count; ++i) values[i] = (load<uint8_t>(codes, i) ^ flip) - offset;
}

SHARDLOAD_VECTORISED void widen_nibbles(const std::byte* __restrict codes, float* values,
                                        int64_t count, int flip, int offset) {
  for (int64_t i = 0; i < count / 2; ++i) {
    const int pair = load<uint8_t>(codes, i);
    values[2 * i] = ((pair & 15) ^ flip) - offset;
    values[2 * i + 1] = ((pair >> 4) ^ flip) - offset;
  }
}

// The grids begin at the group of the first value, which has `first` values left.
SHARDLOAD_VECTORISED void scale_groups(float* values, int64_t count, int64_t first, int64_t size,
                                       const float* scale, const float* zero, const float* bias) {
  for (int64_t group = 0, begin = 0; begin < count; ++group) {
    const int64_t end = std::min(count, first + group * size);
    // Subtracting 0 and adding -0 change no value, not even the sign of a zero.
    const float minus = zero ? zero[group] : 0.f, plus = bias ? bias[group] : -0.f;
    const float times = scale[group];
    for (int64_t i = begin; i < end; ++i) values[i] = (values[i] - minus) * times + plus;
    begin = end;
  }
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

}  // namespace

Formula::Formula(int64_t rows, int64_t columns) : rows_(rows), columns_(columns) {
  require(0 < std::min(rows, columns) && std::max(rows, columns) < kLargestSize,
          "a formula's matrix is empty or too large");
}

void Formula::set_integers(int bits, int flip, int offset) {
  require((bits == 4 || bits == 8) && (flip | offset) >> bits == 0, "codes have 4 or 8 bits");
  bits_ = bits, flip_ = flip, offset_ = offset;
}

void Formula::set_grids(Groups rows, Groups columns, Floats scale, Floats zero, Floats bias) {
  for (const Groups& groups : {rows, columns})
    require(0 <= groups.skipped && groups.skipped < groups.size && groups.size < kLargestSize,
            "a formula's groups are malformed");
  const size_t size = (rows.of(rows_ - 1) + 1) * (columns.of(columns_ - 1) + 1);
  require(scale.size() == size && (zero.empty() || zero.size() == size) &&
              (bias.empty() || bias.size() == size),
          "a formula's grids do not fit its matrix");
  row_groups_ = rows, column_groups_ = columns;
  scale_.assign(scale.begin(), scale.end());
  zero_.assign(zero.begin(), zero.end());
  bias_.assign(bias.begin(), bias.end());
}

void Formula::add_product(Floats up, Floats down, float alpha) {
  const int64_t rank = up.size() / rows_;
  require(rank > 0 && std::ssize(up) == rows_ * rank && std::ssize(down) == rank * columns_,
          "a formula's factors do not fit its matrix");
  Product product{rank, alpha, {up.begin(), up.end()}, {}};
  product.up.resize((rows_ + kTileRows) * rank);
  product.down.resize(panels_of(columns_) * rank * kPanelColumns);
  for (int64_t k = 0; k < rank; ++k) {
    for (int64_t column = 0; column < columns_; column += kPanelColumns)
      std::copy_n(&down[k * columns_ + column], std::min(kPanelColumns, columns_ - column),
                  &product.down[column * rank + k * kPanelColumns]);
  }
  products_.push_back(std::move(product));
}

bool Formula::converts(Element from, Element to) {
  return is_known(from) && from != Element::kFloat64 &&
         (to == Element::kFloat16 || to == Element::kBFloat16 || to == Element::kFloat32);
}

void Formula::decode(Element from, const std::byte* codes, float* values, int64_t count) const {
  if (from == Element::kByte)
    return (bits_ == 4 ? widen_nibbles : widen_bytes)(codes, values, count, flip_, offset_);
#ifdef __x86_64__
  if (from == Element::kE4M3 && __builtin_cpu_supports("avx2"))
    return widen_e4m3(codes, values, count);
#endif
  with_type(from, [&]<typename From>(From) { widen<From>(codes, values, count); });
}

void Formula::rescale(float* values, int64_t row, int64_t column, int64_t count) const {
  const Groups& groups = column_groups_;
  const int64_t at = row_groups_.of(row) * (groups.of(columns_ - 1) + 1) + groups.of(column);
  const int64_t first = groups.size - (column + groups.skipped) % groups.size;
  scale_groups(values, count, first, groups.size, &scale_[at], zero_.empty() ? nullptr : &zero_[at],
               bias_.empty() ? nullptr : &bias_[at]);
}

void Formula::apply(const Block& block, Extremes& extremes) const {
  alignas(64) Tile tile = {};
  const int64_t height = products_.empty() ? 1 : kTileRows;
  const int64_t per_code = values_per_code(block.from);
  for (int64_t top = 0; top < block.rows; top += height) {
    const int64_t rows = std::min(height, block.rows - top);
    for (int64_t left = 0; left < block.columns; left += kTileColumns) {
      const int64_t count = std::min(kTileColumns, block.columns - left);
      const std::byte* codes =
          block.source + top * block.source_stride + left / per_code * element_size(block.from);
      for (int64_t row = 0; row < rows; ++row) {
        decode(block.from, codes + row * block.source_stride, tile[row], count);
        if (!scale_.empty()) rescale(tile[row], block.row + top + row, block.column + left, count);
      }
      for (const Product& product : products_)
        shardload::add_product(tile, &product.up[(block.row + top) * product.rank],
                               &product.down[(block.column + left) * product.rank], product.rank,
                               panels_of(count), product.alpha);
      std::byte* target = block.target + top * block.target_stride + left * element_size(block.to);
      for (int64_t row = 0; row < rows; ++row) {
        const uint32_t largest =
            narrow(block.to, tile[row], target + row * block.target_stride, count);
        if (!is_ordinary(Element::kFloat32, largest))
          extremes.add(Element::kFloat32, reinterpret_cast<const std::byte*>(tile[row]), count);
      }
    }
  }
}

}  // namespace shardload

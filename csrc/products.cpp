#include "products.hpp"

#include <algorithm>
#include <new>

#include "elements.hpp"

namespace shardload {
namespace {

constexpr std::align_val_t kCacheLine{64};

std::shared_ptr<float[]> aligned_floats(int64_t count) {
  return {new (kCacheLine) float[count], [](float* all) { operator delete[](all, kCacheLine); }};
}

struct Operands {
  float* tile;
  const float *up, *down;
  int64_t stride, rank, count;
  float alpha;
};

// The sums of kRows rows, two vectors wide, stay in registers. Each adds its terms in the order of
// the rank, so the size of the vectors does not change the result.
template <int64_t kLanes, int64_t kRows>
SHARDLOAD_INLINE void add_blocks(const Operands& all) {
  // Never deduce this type with `auto`, which would forget that it need not be aligned.
  typedef float Lanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
  const auto [tile, ups, downs, stride, rank, count, alpha] = all;
  for (int64_t column = 0; column < count; column += 2 * kLanes) {
    const int64_t within = column % kPanelColumns;
    const float* down = downs + (column - within) * rank + within;
    for (int64_t top = 0; top < kUpdateRows; top += kRows) {
      Lanes left[kRows] = {}, right[kRows] = {};
      const float* up = ups + top * rank;
      for (int64_t k = 0; k < rank; ++k) {
        const Lanes* factors = reinterpret_cast<const Lanes*>(down + k * kPanelColumns);
        const Lanes a = factors[0], b = factors[1];
#pragma GCC unroll 12
        for (int64_t row = 0; row < kRows; ++row) {
          left[row] += up[row * rank + k] * a;
          right[row] += up[row * rank + k] * b;
        }
      }
#pragma GCC unroll 12
      for (int64_t row = 0; row < kRows; ++row) {
        Lanes* values = reinterpret_cast<Lanes*>(tile + (top + row) * stride + column);
        values[0] += alpha * left[row];
        values[1] += alpha * right[row];
      }
    }
  }
}

#ifdef __x86_64__
__attribute__((target("avx512f"))) void add_in_32_registers(const Operands& all) {
  add_blocks<16, kUpdateRows>(all);
}
#endif

SHARDLOAD_VECTORISED void add_in_16_registers(const Operands& all) {
  add_blocks<8, kUpdateRows / 2>(all);
}

SHARDLOAD_VECTORISED double add_squares(const float* values, int64_t count) {
  constexpr int64_t kSums = 64;  // Enough that no addition waits for the one before it.
  float sums[kSums] = {};
  int64_t i = 0;
  for (; i + kSums <= count; i += kSums) {
    for (int64_t lane = 0; lane < kSums; ++lane) sums[lane] += values[i + lane] * values[i + lane];
  }
  for (; i < count; ++i) sums[i % kSums] += values[i] * values[i];
  double total = 0;
  for (const float sum : sums) total += sum;
  return total;
}

SHARDLOAD_VECTORISED void multiply_each(float* values, int64_t count, float factor) {
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

}  // namespace

Product::Product(std::span<const float> up, std::span<const float> down, int64_t rank, float alpha)
    : rank_(rank), alpha_(alpha), up_(aligned_floats(up.size() + kUpdateRows * rank)) {
  std::fill_n(std::ranges::copy(up, up_.get()).out, kUpdateRows * rank, 0.f);
  const int64_t columns = down.size() / rank;
  down_ = aligned_floats((columns + kPanelColumns) * rank);
  float* next = down_.get();
  for (int64_t column = 0; column < columns; column += kPanelColumns) {
    const int64_t count = std::min(kPanelColumns, columns - column);
    for (int64_t k = 0; k < rank; ++k) {
      next = std::copy_n(&down[k * columns + column], count, next);
      next = std::fill_n(next, kPanelColumns - count, 0.f);
    }
  }
}

void Product::add_to(float* tile, int64_t stride, int64_t row, int64_t column,
                     int64_t count) const {
  const Operands all{tile, &up_[row * rank_], &down_[column * rank_], stride, rank_, count, alpha_};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return add_in_32_registers(all);
#endif
  add_in_16_registers(all);
}

double sum_of_squares(const float* values, int64_t count) { return add_squares(values, count); }

void multiply(float* values, int64_t count, float factor) { multiply_each(values, count, factor); }

}  // namespace shardload

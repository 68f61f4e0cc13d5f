#include "products.hpp"

#include <algorithm>
#include <new>

#include "decoder.hpp"

#if defined(__x86_64__) && !defined(__clang__)
#define SHARDLOAD_PAIRS
#endif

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

bool has_avx512() { return usable_loops().front()->name == std::string_view("avx512"); }

// Whether the factors are bfloat16, on a CPU that multiplies two of those as fast as one float.
bool suit_pairs([[maybe_unused]] std::span<const float> up,
                [[maybe_unused]] std::span<const float> down) {
#ifdef SHARDLOAD_PAIRS
  if (!has_avx512() || !__builtin_cpu_is("amd") || !__builtin_cpu_supports("avx512bf16"))
    return false;
  uint32_t bits = 0;
  for (const float value : up) bits |= to_bits(value);
  for (const float value : down) bits |= to_bits(value);
  return (bits & 0xffff) == 0;
#else
  return false;
#endif
}

// The CPU adds the term of the upper half first, and rounds after each, as for two floats. So the
// result has the same bits, unless a term is below 1e-38.
float pair_of(float first, float second) {
  return from_bits(to_bits(first) | to_bits(second) >> 16);
}

// The sums of kRows rows, two vectors wide, stay in registers. Each adds its terms in the order of
// the rank, so the size of the vectors does not change the result.
template <int64_t kLanes, int64_t kRows, bool kPairs = false>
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
          if constexpr (kPairs) {
            typedef int32_t Words __attribute__((vector_size(4 * kLanes)));
            const Words pair = Words{} + static_cast<int32_t>(to_bits(up[row * rank + k]));
            asm("vdpbf16ps %2, %1, %0" : "+v"(left[row]) : "v"(pair), "v"(a));
            asm("vdpbf16ps %2, %1, %0" : "+v"(right[row]) : "v"(pair), "v"(b));
          } else {
            left[row] += up[row * rank + k] * a;
            right[row] += up[row * rank + k] * b;
          }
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

#ifdef SHARDLOAD_PAIRS
__attribute__((target("avx512f,avx512bf16"))) void add_in_pairs(const Operands& all) {
  add_blocks<16, kUpdateRows, true>(all);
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
    : alpha_(alpha), in_pairs_(rank % 2 == 0 && suit_pairs(up, down)) {
  const int64_t step = in_pairs_ ? 2 : 1, ups = up.size() / step, columns = down.size() / rank;
  rank_ = rank / step;
  up_ = aligned_floats(ups + kUpdateRows * rank_);
  for (int64_t i = 0; i < ups; ++i) up_[i] = in_pairs_ ? pair_of(up[2 * i], up[2 * i + 1]) : up[i];
  std::fill_n(&up_[ups], kUpdateRows * rank_, 0.f);
  down_ = aligned_floats((columns + kPanelColumns) * rank_);
  float* next = down_.get();
  for (int64_t column = 0; column < columns; column += kPanelColumns) {
    const int64_t count = std::min(kPanelColumns, columns - column);
    for (int64_t k = 0; k < rank; k += step) {
      const float* row = &down[k * columns + column];
      next = in_pairs_ ? std::transform(row, row + count, row + columns, next, pair_of)
                       : std::copy_n(row, count, next);
      next = std::fill_n(next, kPanelColumns - count, 0.f);
    }
  }
}

void Product::add_to(float* tile, int64_t stride, int64_t row, int64_t column,
                     int64_t count) const {
  const Operands all{tile, &up_[row * rank_], &down_[column * rank_], stride, rank_, count, alpha_};
#ifdef SHARDLOAD_PAIRS
  if (in_pairs_) return add_in_pairs(all);
#endif
#ifdef __x86_64__
  if (has_avx512()) return add_in_32_registers(all);
#endif
  add_in_16_registers(all);
}

double sum_of_squares(const float* values, int64_t count) { return add_squares(values, count); }

void multiply(float* values, int64_t count, float factor) { multiply_each(values, count, factor); }

}  // namespace shardload

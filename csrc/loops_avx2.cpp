// The loops with eight lanes. CMakeLists.txt gives this file its instruction set, and
// loops_avx512.cpp explains the operations.
#ifdef __x86_64__
#include <immintrin.h>

#include "loops.hpp"

namespace shardload {
namespace {

constexpr int kLanes = 8;
typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));

SHARDLOAD_INLINE __m128i load_128(const std::byte* at) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
}

SHARDLOAD_INLINE Floats widen(Float32, const std::byte* at) {
  return Floats(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)));
}
SHARDLOAD_INLINE Floats widen(Float16, const std::byte* at) {
  return _mm256_cvtph_ps(load_128(at));
}
SHARDLOAD_INLINE Floats widen(BFloat16, const std::byte* at) {
  return Floats(Words(_mm256_cvtepu16_epi32(load_128(at))) << 16);
}
SHARDLOAD_INLINE Floats widen(E5M2, const std::byte* at) {
  const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(at, 0));
  return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepu8_epi16(bytes), 8));
}
SHARDLOAD_INLINE Floats widen(E4M3, const std::byte* at) {
  const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(at, 0));
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(bytes), 7);
  const __m128i carried = _mm_add_epi16(shifted, _mm_set1_epi16(0x80));
  return _mm256_cvtph_ps(shifted ^ (carried & _mm_set1_epi16(0x4000))) * 256.f;
}

SHARDLOAD_INLINE Words through_window(const std::byte* at, Words window) {
  const __m256i bytes = _mm256_broadcastsi128_si256(load_128(at));
  return Words(_mm256_shuffle_epi8(bytes, __m256i(window))) >> (window & 31);
}

struct Sixteen {
  const __m256 lower, upper;
  explicit Sixteen(const float* table)
      : lower(_mm256_loadu_ps(table)), upper(_mm256_loadu_ps(table + 8)) {}
  Floats operator[](Words codes) const {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(lower, __m256i(codes)),
                            _mm256_permutevar8x32_ps(upper, __m256i(codes)), __m256(codes << 28));
  }
};

SHARDLOAD_INLINE Floats picked(const float* table, int64_t size, Words indices) {
  if (size <= 16) return Sixteen(table)[indices];
  return _mm256_i32gather_ps(table, __m256i(indices), sizeof(float));
}

SHARDLOAD_INLINE Words upper_halves(Words first, Words second) {
  const __m256i halves = _mm256_packus_epi32(__m256i(first >> 16), __m256i(second >> 16));
  return Words(_mm256_permute4x64_epi64(halves, 0xd8));
}
SHARDLOAD_INLINE __m128i float16_of(Floats values) {
  return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}
SHARDLOAD_INLINE Words float16_of(Floats first, Floats second) {
  return Words(_mm256_set_m128i(float16_of(second), float16_of(first)));
}
SHARDLOAD_INLINE Words float16_pairs(Floats low, Floats high) {
  return Words(_mm256_cvtepu16_epi32(float16_of(low))) |
         Words(_mm256_cvtepu16_epi32(float16_of(high))) << 16;
}

// The two halves of each vector are transposed side by side, and then exchanged.
SHARDLOAD_INLINE void transpose(Words (&square)[kLanes]) {
  __m256i quarters[kLanes];
#pragma GCC unroll 2
  for (int top = 0; top < kLanes; top += 4) {
    const __m256i a = __m256i(square[top]), b = __m256i(square[top + 1]);
    const __m256i c = __m256i(square[top + 2]), d = __m256i(square[top + 3]);
    const __m256i low_ab = _mm256_unpacklo_epi32(a, b), low_cd = _mm256_unpacklo_epi32(c, d);
    const __m256i high_ab = _mm256_unpackhi_epi32(a, b), high_cd = _mm256_unpackhi_epi32(c, d);
    quarters[top] = _mm256_unpacklo_epi64(low_ab, low_cd);
    quarters[top + 1] = _mm256_unpackhi_epi64(low_ab, low_cd);
    quarters[top + 2] = _mm256_unpacklo_epi64(high_ab, high_cd);
    quarters[top + 3] = _mm256_unpackhi_epi64(high_ab, high_cd);
  }
#pragma GCC unroll 4
  for (int row = 0; row < 4; ++row) {
    square[row] = Words(_mm256_permute2x128_si256(quarters[row], quarters[row + 4], 0x20));
    square[row + 4] = Words(_mm256_permute2x128_si256(quarters[row], quarters[row + 4], 0x31));
  }
}

SHARDLOAD_INLINE void put_past_cache(std::byte* at, Words words) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(at), __m256i(words));
}

SHARDLOAD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
SHARDLOAD_INLINE float sum_of(Floats values) {
  const __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

#include "loops_body.hpp"

}  // namespace

const Loops kAvx2Loops = named("avx2");

}  // namespace shardload
#endif

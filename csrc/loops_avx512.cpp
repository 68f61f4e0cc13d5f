// The loops with sixteen lanes. CMakeLists.txt gives this file its instruction set.
#ifdef __x86_64__
// GCC 12 warns of the lanes that its own intrinsics leave undefined.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>

#include "loops.hpp"

namespace shardload {
namespace {

constexpr int kLanes = 16;
typedef float Floats __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));

SHARDLOAD_INLINE __m128i load_128(const std::byte* at) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
}
SHARDLOAD_INLINE __m256i load_256(const std::byte* at) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
}

SHARDLOAD_INLINE Floats widen(Float32, const std::byte* at) { return _mm512_loadu_ps(at); }
SHARDLOAD_INLINE Floats widen(Float16, const std::byte* at) {
  return _mm512_cvtph_ps(load_256(at));
}
SHARDLOAD_INLINE Floats widen(BFloat16, const std::byte* at) {
  return Floats(Words(_mm512_cvtepu16_epi32(load_256(at))) << 16);
}
SHARDLOAD_INLINE Floats widen(E5M2, const std::byte* at) {
  return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load_128(at)), 8));
}
// The fields move to their places in a float16, whose exponent has a bias that is 8 larger. Adding
// 1 to the magnitude carries into the exponent's top bit for a NaN alone.
SHARDLOAD_INLINE Floats widen(E4M3, const std::byte* at) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_128(at)), 7);
  const __m256i carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
  return _mm512_cvtph_ps(shifted ^ (carried & _mm256_set1_epi16(0x4000))) * 256.f;
}

// The field is in the lowest bits of each lane, under others.
SHARDLOAD_INLINE Words through_window(const std::byte* at, Words window) {
  const __m512i bytes = _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(at)), __m512i(window));
  return Words(_mm512_rorv_epi32(bytes, __m512i(window)));
}

// A table for the lowest four bits.
struct Sixteen {
  const __m512 values;
  explicit Sixteen(const float* table) : values(_mm512_loadu_ps(table)) {}
  Floats operator[](Words codes) const { return _mm512_permutexvar_ps(__m512i(codes), values); }
};

SHARDLOAD_INLINE Floats picked(const float* table, int64_t size, Words words) {
  const __m512i indices = __m512i(words);
  if (size > 256) return _mm512_i32gather_ps(indices, table, sizeof(float));
  __m512 values = _mm512_setzero_ps();
  for (int first = 0; first < size; first += 32) {
    const __m512 these = _mm512_permutex2var_ps(_mm512_loadu_ps(table + first), indices,
                                                _mm512_loadu_ps(table + first + 16));
    values = _mm512_mask_mov_ps(values, _mm512_cmpge_epi32_mask(indices, _mm512_set1_epi32(first)),
                                these);
  }
  return values;
}

SHARDLOAD_INLINE Words upper_halves(Words first, Words second) {
  constexpr Words kLane = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Words(_mm512_permutex2var_epi16(__m512i(first), __m512i(kLane * 0x40004 + 0x30001),
                                         __m512i(second)));
}
SHARDLOAD_INLINE __m256i float16_of(Floats values) {
  return _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}
SHARDLOAD_INLINE Words float16_of(Floats first, Floats second) {
  return Words(
      _mm512_inserti64x4(_mm512_castsi256_si512(float16_of(first)), float16_of(second), 1));
}
SHARDLOAD_INLINE Words float16_pairs(Floats low, Floats high) {
  constexpr Words kLane = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Words(_mm512_permutex2var_epi16(_mm512_castsi256_si512(float16_of(low)),
                                         __m512i(kLane * 0x10001 + 0x200000),
                                         _mm512_castsi256_si512(float16_of(high))));
}

// Four rounds, each of which interleaves the upper rows with the lower ones.
SHARDLOAD_INLINE void transpose(Words (&square)[kLanes]) {
  constexpr Words kLow = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Words next[kLanes];
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row)
      next[row] = Words(_mm512_permutex2var_epi32(
          __m512i(square[row / 2]), __m512i(kLow + row % 2 * 8), __m512i(square[row / 2 + 8])));
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) square[row] = next[row];
  }
}

SHARDLOAD_INLINE void put_past_cache(std::byte* at, Words words) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(at), __m512i(words));
}

SHARDLOAD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}
SHARDLOAD_INLINE float sum_of(Floats values) { return _mm512_reduce_add_ps(values); }

#include "loops_body.hpp"

}  // namespace

const Loops kAvx512Loops = named("avx512");

}  // namespace shardload
#endif

// The loops with four lanes, for any CPU. loops_avx512.cpp explains the operations.
#include "loops.hpp"

namespace shardload {
namespace {

constexpr int kLanes = 4;
typedef float Floats __attribute__((vector_size(16)));
typedef uint32_t Words __attribute__((vector_size(16)));

template <typename Vector, typename Make>
SHARDLOAD_INLINE Vector by_lane(Make make) {
  return Vector{make(0), make(1), make(2), make(3)};
}

template <typename Type>
SHARDLOAD_INLINE Floats widen(Type, const std::byte* at) {
  float values[kLanes];
  for (int lane = 0; lane < kLanes; ++lane)
    values[lane] = Type::widen(load<typename Type::Bits>(at, lane));
  return __builtin_bit_cast(Floats, values);
}

SHARDLOAD_INLINE Words through_window(const std::byte* at, Words window) {
  return by_lane<Words>([&](int lane) -> uint32_t {
    const uint32_t places = window[lane];
    const uint32_t low = load<uint8_t>(at, places >> 8 & 15);
    return (low << 8 | load<uint8_t>(at, places >> 16 & 15) << 16) >> (places & 31);
  });
}

SHARDLOAD_INLINE Floats picked(const float* table, int64_t, Words indices) {
  return by_lane<Floats>([&](int lane) { return table[indices[lane]]; });
}

struct Sixteen {
  const float* const table;
  explicit Sixteen(const float* values) : table(values) {}
  Floats operator[](Words codes) const { return picked(table, 16, codes & 15); }
};

SHARDLOAD_INLINE Words upper_halves(Words first, Words second) {
  return Words{first[0], first[2], second[0], second[2]} >> 16 |
         (Words{first[1], first[3], second[1], second[3]} & ~0xffffu);
}
SHARDLOAD_INLINE Words float16_pairs(Floats low, Floats high) {
  return by_lane<Words>([&](int lane) {
    return Float16::narrow(low[lane]) | uint32_t{Float16::narrow(high[lane])} << 16;
  });
}
SHARDLOAD_INLINE Words float16_of(Floats first, Floats second) {
  return float16_pairs(Floats{first[0], first[2], second[0], second[2]},
                       Floats{first[1], first[3], second[1], second[3]});
}

SHARDLOAD_INLINE void transpose(Words (&square)[kLanes]) {
  const Words a = square[0], b = square[1], c = square[2], d = square[3];
  for (int row = 0; row < kLanes; ++row) square[row] = Words{a[row], b[row], c[row], d[row]};
}

SHARDLOAD_INLINE void put_past_cache(std::byte* at, Words words) { store(at, 0, words); }

SHARDLOAD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
SHARDLOAD_INLINE float sum_of(Floats four) { return (four[0] + four[2]) + (four[1] + four[3]); }

#include "loops_body.hpp"

}  // namespace

const Loops kPortableLoops = named("portable");

}  // namespace shardload

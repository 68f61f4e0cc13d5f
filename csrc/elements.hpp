// The element types that the engine knows, and how one value of each is widened and narrowed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

// Loops without branches, which the compiler vectorises for whichever CPU runs the build.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define SHARDLOAD_VECTORISED \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define SHARDLOAD_VECTORISED
#endif
#define SHARDLOAD_INLINE __attribute__((always_inline)) static inline

namespace shardload {

// Whatever is neither converted nor inspected moves as kByte.
enum class Element : int64_t { kByte, kFloat16, kBFloat16, kFloat32, kFloat64, kE4M3, kE5M2 };

constexpr bool is_known(Element element) {
  return static_cast<uint64_t>(element) <= static_cast<uint64_t>(Element::kE5M2);
}

constexpr int64_t element_size(Element element) {
  constexpr int64_t kSizes[] = {1, 2, 2, 4, 8, 1, 1};
  return kSizes[static_cast<int64_t>(element)];
}

constexpr uint32_t kMagnitude = 0x7fffffff;
constexpr uint32_t kInfinity = 0x7f800000;

SHARDLOAD_INLINE uint32_t to_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
SHARDLOAD_INLINE float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Files do not align their tensors.
template <typename Bits>
SHARDLOAD_INLINE Bits load(const std::byte* array, int64_t index) {
  Bits bits;
  std::memcpy(&bits, array + index * sizeof bits, sizeof bits);
  return bits;
}

template <typename Bits>
SHARDLOAD_INLINE void store(std::byte* array, int64_t index, Bits bits) {
  std::memcpy(array + index * sizeof bits, &bits, sizeof bits);
}

// Without the sign, floats are ordered as their bits are, with infinity and then NaN on top.
template <typename Bits>
constexpr Bits kWithoutSign = static_cast<Bits>(~Bits{0}) >> 1;

// Rounding is to the nearest even value, bit for bit as torch does it on a CPU.

struct Float16 {
  using Bits = uint16_t;
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;
  static constexpr uint32_t kSmallestNormal = (127 - 14) << 23;
  static constexpr uint32_t kTooLarge = (127 + 16) << 23;

  SHARDLOAD_INLINE float widen(Bits half) {
    const uint32_t magnitude = half & 0x7fff;
    const uint32_t subnormal = to_bits(static_cast<int32_t>(magnitude) * 0x1p-24f);
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kBiasGap : kBiasGap);
    return from_bits((half & 0x8000u) << 16 | (magnitude < 0x400 ? subnormal : normal));
  }
  SHARDLOAD_INLINE Bits narrow(float value) {
    const uint32_t bits = to_bits(value), magnitude = bits & kMagnitude;
    // Beside 0.5 a float's last bit is worth 2^-24, so the addition rounds to a subnormal half.
    const uint32_t subnormal = to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f);
    const uint32_t normal = (magnitude - kBiasGap + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uint32_t finite = magnitude < kSmallestNormal ? subnormal : normal;
    const uint32_t special = magnitude > kInfinity ? 0x7e00 : 0x7c00;
    return (bits >> 16 & 0x8000) | (magnitude < kTooLarge ? finite : special);
  }
};

struct BFloat16 {
  using Bits = uint16_t;
  SHARDLOAD_INLINE float widen(Bits half) { return from_bits(uint32_t{half} << 16); }
  SHARDLOAD_INLINE Bits narrow(float value) {
    const uint32_t bits = to_bits(value);
    const uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return value != value ? 0x7fc0 : nearest_even;
  }
};

struct Float32 {
  using Bits = uint32_t;
  SHARDLOAD_INLINE float widen(Bits bits) { return from_bits(bits); }
  SHARDLOAD_INLINE Bits narrow(float value) { return to_bits(value); }
};

struct Float64 {
  using Bits = uint64_t;
  SHARDLOAD_INLINE double widen(Bits bits) { return __builtin_bit_cast(double, bits); }
  SHARDLOAD_INLINE Bits narrow(float value) { return __builtin_bit_cast(Bits, double{value}); }
};

struct E4M3 {
  using Bits = uint8_t;
  SHARDLOAD_INLINE float widen(Bits code) {
    const int32_t magnitude = code & 0x7f;
    const uint32_t subnormal = to_bits(magnitude * 0x1p-9f);
    const uint32_t normal = (magnitude << 20) + ((127 - 7) << 23);
    const uint32_t nan = magnitude == 0x7f ? 0x7fc00000 : 0;
    return from_bits((code & 0x80u) << 24 | (magnitude < 8 ? subnormal : normal) | nan);
  }
};

struct E5M2 {
  using Bits = uint8_t;
  SHARDLOAD_INLINE float widen(Bits code) { return Float16::widen(code << 8); }
};

// Calls `use` with a value of the struct for `element`, which is not kByte.
template <typename Use>
auto with_type(Element element, Use use) {
  switch (element) {
    case Element::kFloat16:
      return use(Float16{});
    case Element::kBFloat16:
      return use(BFloat16{});
    case Element::kFloat32:
      return use(Float32{});
    case Element::kFloat64:
      return use(Float64{});
    case Element::kE4M3:
      return use(E4M3{});
    default:
      return use(E5M2{});
  }
}

template <typename Type>
concept Narrowable = requires { Type::narrow(0.f); };

}  // namespace shardload

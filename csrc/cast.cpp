#include "cast.hpp"

#include <cmath>
#include <cstring>

// The loops have no branches, so the compiler vectorises them for whichever CPU runs the build.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define SHARDLOAD_VECTORISED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define SHARDLOAD_VECTORISED
#endif
#define SHARDLOAD_INLINE __attribute__((always_inline)) static inline

namespace shardload {
namespace {

constexpr uint32_t kMagnitude = 0x7fffffff;
constexpr uint32_t kInfinity = 0x7f800000;

SHARDLOAD_INLINE uint32_t to_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
SHARDLOAD_INLINE float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

struct Float16 {
  using Stored = uint16_t;
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;
  static constexpr uint32_t kSmallestNormal = (127 - 14) << 23;
  static constexpr uint32_t kTooLarge = (127 + 16) << 23;

  SHARDLOAD_INLINE float widen(Stored half) {
    const uint32_t magnitude = half & 0x7fff;
    const uint32_t subnormal = to_bits(static_cast<int32_t>(magnitude) * 0x1p-24f);
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kBiasGap : kBiasGap);
    return from_bits((half & 0x8000u) << 16 | (magnitude < 0x400 ? subnormal : normal));
  }
  SHARDLOAD_INLINE Stored narrow(float value) {
    const uint32_t bits = to_bits(value), magnitude = bits & kMagnitude;
    // Beside 0.5 a float's last bit is worth 2^-24, so the addition rounds to a subnormal half.
    const uint32_t subnormal = to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f);
    const uint32_t normal = (magnitude - kBiasGap + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uint32_t finite = magnitude < kSmallestNormal ? subnormal : normal;
    const uint32_t special = magnitude > kInfinity ? 0x7e00 : 0x7c00;
    return (bits >> 16 & 0x8000) | (magnitude < kTooLarge ? finite : special);
  }
  SHARDLOAD_INLINE bool infinite(Stored half) { return (half & 0x7fff) == 0x7c00; }
};

struct BFloat16 {
  using Stored = uint16_t;
  SHARDLOAD_INLINE float widen(Stored half) { return from_bits(uint32_t{half} << 16); }
  SHARDLOAD_INLINE Stored narrow(float value) {
    const uint32_t bits = to_bits(value);
    const uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (bits & kMagnitude) > kInfinity ? 0x7fc0 : nearest_even;
  }
  SHARDLOAD_INLINE bool infinite(Stored half) { return (half & 0x7fff) == 0x7f80; }
};

template <typename Float>
struct Native {
  using Stored = Float;
  SHARDLOAD_INLINE float widen(Stored value) { return static_cast<float>(value); }
  SHARDLOAD_INLINE Stored narrow(float value) { return value; }
  SHARDLOAD_INLINE bool infinite(Stored value) { return __builtin_fabs(value) == HUGE_VAL; }
};

// Every conversion passes through float32. For float64 to a 16-bit type that rounds twice, as
// torch does.
template <typename From, typename To>
SHARDLOAD_VECTORISED bool convert(const std::byte* source, std::byte* target, int64_t count) {
  uint32_t overflowed = 0;
  for (int64_t i = 0; i < count; ++i) {
    typename From::Stored before;
    std::memcpy(&before, source + i * sizeof before, sizeof before);
    const typename To::Stored after = To::narrow(From::widen(before));
    std::memcpy(target + i * sizeof after, &after, sizeof after);
    overflowed |= To::infinite(after) & !From::infinite(before);
  }
  return overflowed;
}

bool copy_bytes(const std::byte* source, std::byte* target, int64_t count) {
  std::memcpy(target, source, count);
  return false;
}

}  // namespace

Converter find_converter(Element from, Element to) {
  using F16 = Float16;
  using BF16 = BFloat16;
  using F32 = Native<float>;
  using F64 = Native<double>;
  constexpr uint64_t kElements = 5;
  static const Converter kConverters[kElements][kElements] = {
      {copy_bytes, nullptr, nullptr, nullptr, nullptr},
      {nullptr, nullptr, convert<F16, BF16>, convert<F16, F32>, convert<F16, F64>},
      {nullptr, convert<BF16, F16>, nullptr, convert<BF16, F32>, convert<BF16, F64>},
      {nullptr, convert<F32, F16>, convert<F32, BF16>, nullptr, convert<F32, F64>},
      {nullptr, convert<F64, F16>, convert<F64, BF16>, convert<F64, F32>, nullptr},
  };
  const auto row = static_cast<uint64_t>(from), column = static_cast<uint64_t>(to);
  return row < kElements && column < kElements ? kConverters[row][column] : nullptr;
}

}  // namespace shardload

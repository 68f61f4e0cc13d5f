#include "value_stats.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace shardload {
namespace {

template <typename Type>
SHARDLOAD_VECTORISED void compare(const std::byte* before, const std::byte* after, int64_t count,
                                  Difference& all) {
  using Bits = typename Type::Bits;
  using Value = decltype(Type::widen(0));
  constexpr int64_t kStretch = 1024, kLanes = 32;  // The compiler may not reorder one long sum.
  constexpr Value kLargest = std::numeric_limits<Value>::max();
  double squares[kLanes] = {}, squares_before[kLanes] = {};
  Value largest[kLanes] = {};
  for (int64_t first = 0; first < count; first += kStretch) {
    Value olds[kStretch], steps[kStretch];
    const int64_t length = std::min(kStretch, count - first);
    int32_t changed = 0, broken = 0;
    for (int64_t i = 0; i < length; ++i) {
      const Value old = Type::widen(load<Bits>(before, first + i));
      const Value now = Type::widen(load<Bits>(after, first + i));
      const bool counts = std::fabs(old) <= kLargest;
      olds[i] = counts ? old : 0, steps[i] = counts ? std::fabs(now - old) : 0;
      changed += counts & (now != old), broken += counts & !(std::fabs(now) <= kLargest);
    }
    all.changed += changed, all.broken += broken;
    for (int64_t i = length; i % kLanes; ++i) olds[i] = steps[i] = 0;
    for (int64_t i = 0; i < length; i += kLanes) {
#pragma GCC unroll 1
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        const Value old = olds[i + lane], step = steps[i + lane];
        squares[lane] += double{step} * step, squares_before[lane] += double{old} * old;
        largest[lane] = largest[lane] < step ? step : largest[lane];
      }
    }
  }
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    all.squares += squares[lane], all.squares_before += squares_before[lane];
    all.largest = std::max<double>(all.largest, largest[lane]);
  }
}

}  // namespace

void Difference::add(Element element, const std::byte* before, const std::byte* after,
                     int64_t count) {
  with_type(element, [&]<typename Type>(Type) { compare<Type>(before, after, count, *this); });
}

void Extremes::add(Element element, const std::byte* values, int64_t count) {
  if (element == Element::kByte) return;
  with_type(element, [&]<typename Type>(Type) {
    for (int64_t i = 0; i < count; ++i) {
      const double value = std::fabs(Type::widen(load<typename Type::Bits>(values, i)));
      has_nan |= std::isnan(value);
      has_infinity |= std::isinf(value);
      if (std::isfinite(value)) largest = std::max(largest, value);
    }
  });
}

bool is_ordinary(Element element, uint64_t magnitude) {
  return element == Element::kByte || with_type(element, [&]<typename Type>(Type) {
           return Type::widen(magnitude) <= kLargestOrdinary;
         });
}

bool are_zeros(const std::byte* data, int64_t bytes) {
  if (bytes >= 8 && load<uint64_t>(data, 0)) return false;  // Nearly all blocks end here.
  return bytes == 0 || (*data == std::byte{0} && std::memcmp(data, data + 1, bytes - 1) == 0);
}

void LongestZeros::add(const std::byte* data, int64_t begin, int64_t bytes) {
  constexpr int64_t kBlockBytes = 4096;
  for (int64_t at = begin, end; at < begin + bytes; at = end) {
    end = std::min(begin + bytes, (at | (kBlockBytes - 1)) + 1);
    if (!are_zeros(data + (at - begin), end - at)) {
      first_ = -1;
      continue;
    }
    if (first_ < 0) first_ = at;
    if (end - first_ > longest_) longest_ = end - first_, offset = first_;
  }
}

}  // namespace shardload

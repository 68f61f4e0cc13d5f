#include "value_stats.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace shardload {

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

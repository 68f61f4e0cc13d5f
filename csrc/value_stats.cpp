#include "value_stats.hpp"

#include <algorithm>
#include <cmath>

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

}  // namespace shardload

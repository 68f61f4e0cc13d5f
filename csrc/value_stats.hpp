// What the engine notices in the values that pass. Its caller decides what that means.
#pragma once

#include <cstdint>
#include <vector>

#include "elements.hpp"

namespace shardload {

// Up to float16's largest value nothing is reported: it overflows no cast, and is no damage.
constexpr double kLargestOrdinary = 65504;

struct Extremes {
  double largest = 0;  // Of the finite magnitudes.
  bool has_nan = false, has_infinity = false;

  // Slow, so it is for values of which `is_ordinary` has said no.
  void add(Element element, const std::byte* values, int64_t count);
  bool is_notable() const { return largest > kLargestOrdinary || has_nan || has_infinity; }
};

// For the bits that a `Mover` returns.
bool is_ordinary(Element element, uint64_t magnitude);

struct OutOfRange : Extremes {
  int64_t tag;
  bool in_result;  // Of a formula, and not in the source.
};

// A place in the source at which a piece begins or ends with zeros, or has a long run of them.
struct Zeros {
  int64_t tag, offset;
};

struct ValueStats {
  std::vector<OutOfRange> out_of_range;
  std::vector<Zeros> zeros;
};

}  // namespace shardload

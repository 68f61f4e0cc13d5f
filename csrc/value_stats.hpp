// What the engine notices in the values that pass. Its caller decides what that means.
#pragma once

#include <cstdint>
#include <optional>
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

bool are_zeros(const std::byte* data, int64_t bytes);

// The longest run of the file's blocks that are zero as far as they were read. Only that one is
// kept, since a pruned tensor has thousands.
class LongestZeros {
 public:
  // For the bytes from `begin` in the file on. Calls come in the order of the file.
  void add(const std::byte* data, int64_t begin, int64_t bytes);
  std::optional<int64_t> offset;

 private:
  int64_t first_ = -1, longest_ = 511;  // Less than a sector is no damage.
};

// How values differ from those that they replace, apart from any that were not finite before.
struct Difference {
  int64_t changed = 0;
  int64_t broken = 0;  // They are not finite now.
  double largest = 0, squares = 0, squares_before = 0;

  void add(Element element, const std::byte* before, const std::byte* after, int64_t count);
};

struct ValueStats {
  std::vector<OutOfRange> out_of_range;
  std::vector<Zeros> zeros;
};

}  // namespace shardload

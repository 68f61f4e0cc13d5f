// Where the codes of a packed row lie, and what they stand for. See loader/core/formulas.py.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "loops.hpp"

namespace shardload {

// The windows of the fewest periods that fill whole vectors: for each vector, one for each field.
struct WindowCycle {
  int64_t values = 0, bytes = 0;
  std::vector<Window> windows;  // Empty if the bits of some vector lie too far apart.
};

struct Coding {
  // A width, and the position of that many bits for each value of a period.
  using Field = std::pair<int, std::vector<int>>;

  // A code stands for `table[code]`, or without a table for `(code ^ flip) - offset`.
  // Throws std::invalid_argument unless the fields lie within a period, and have at most 8 bits.
  Coding(int64_t period_bytes, std::vector<Field> fields, int flip, int offset,
         std::vector<float> table);

  const WindowCycle& cycle(int64_t lanes) const { return cycles_[lanes / 8]; }
  // For a coding without windows: `count` values from the `first` of the period at `bytes`.
  void decode_singly(const std::byte* bytes, int64_t first, int64_t count, float* values) const;

  int64_t period_bytes, period_values;
  std::vector<Field> fields;
  std::vector<int> widths;
  int flip, offset, bits = 0;
  bool has_table;
  std::vector<float> meanings;  // Repeated, as a `Run` wants them.

 private:
  WindowCycle plan_cycle(int64_t lanes) const;

  std::array<WindowCycle, 3> cycles_;  // Of 4, 8 and 16 lanes.
};

}  // namespace shardload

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

// A width, and the position of that many bits for each code of a period.
using BitField = std::pair<int, std::vector<int>>;

// Code number `n` of a period stands for the `length` values of entry `firsts[n] + code`.
class Codebook {
 public:
  // Throws std::invalid_argument unless every code lies within a period, and has an entry.
  Codebook(int64_t period_bytes, const std::vector<BitField>& fields, int length,
           std::vector<float> entries, std::vector<int> firsts);

  int64_t period_values() const { return length_ * std::ssize(firsts_); }
  // Sets the values of one period, or multiplies them. It may read one byte past the period.
  void look_up(const std::byte* period, float* values, bool multiplies) const;

  const int64_t period_bytes;

 private:
  struct Part {
    int byte, shift, mask;  // The mask and the shift are for its place in the code.
  };

  template <int kLength, int kFields, bool kMultiplies>
  void look_up(const std::byte* period, float* values) const;

  int length_, fields_;
  std::vector<Part> parts_;  // Those of each code in turn.
  std::vector<float> entries_;
  std::vector<int> firsts_;
};

struct Coding {
  using Field = BitField;

  // A code stands for `table[code]`, or without a table for `(code ^ flip) - offset`.
  // Throws std::invalid_argument unless the fields lie within a period, and have at most 8 bits.
  Coding(int64_t period_bytes, std::vector<Field> fields, int flip, int offset,
         std::vector<float> table);
  // A value is the product of what the books give. It has no windows.
  explicit Coding(std::vector<Codebook> books);

  const WindowCycle& cycle(int64_t lanes) const { return cycles_[lanes / 8]; }
  // For a coding without windows: `count` values from the `first` of the period at `bytes`.
  void decode_singly(const std::byte* bytes, int64_t first, int64_t count, float* values) const;

  int64_t period_bytes, period_values;
  std::vector<Field> fields;
  std::vector<int> widths;
  int flip = 0, offset = 0, bits = 0;
  bool has_table = false;
  std::vector<float> meanings;  // Repeated, as a `Run` wants them.

 private:
  WindowCycle plan_cycle(int64_t lanes) const;
  void look_up(const std::byte* bytes, int64_t first, int64_t count, float* values) const;

  std::vector<Codebook> books_;
  std::array<WindowCycle, 3> cycles_;  // Of 4, 8 and 16 lanes.
};

}  // namespace shardload

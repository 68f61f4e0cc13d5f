// Where the codes of a packed row lie, and what they stand for. See loader/core/formulas.py.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace shardload {

class Coding {
 public:
  // A width, and the position of that many bits for each value of a period.
  using Field = std::pair<int, std::vector<int>>;

  // A code stands for `table[code]`, or without a table for `(code ^ flip) - offset`.
  // Throws std::invalid_argument unless the fields lie within a period, and have at most 8 bits.
  Coding(int64_t period_bytes, std::vector<Field> fields, int flip, int offset,
         std::vector<float> table);

  // Values `first` to `first + count` of a row. Bytes past its end count as zeros.
  void decode(std::span<const std::byte> row, int64_t first, int64_t count, float* values) const;

 private:
  // How one field of eight consecutive values is taken from the 16 bytes at `byte`.
  struct Window {
    int64_t byte;
    std::array<int8_t, 32> shuffle;
    std::array<int32_t, 8> shifts;
  };

  void plan_windows();
  float decode_one(std::span<const std::byte> row, int64_t index) const;
  template <size_t kFields>
  void decode_octets(std::span<const std::byte> row, int64_t first, int64_t count,
                     float* values) const;

  int64_t period_bytes_, period_values_;  // The second is a multiple of 8.
  std::vector<Field> fields_;
  int flip_, offset_, bits_ = 0;
  bool has_table_;
  std::array<float, 256> meanings_ = {};
  std::vector<Window> windows_;  // Empty if the coding or the CPU does not allow them.
};

}  // namespace shardload

// Arithmetic on a matrix on its way from the source to the target, in float32 and in the cache:
//   (codes - zero) * scale + bias, plus any number of products alpha * up @ down.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "findings.hpp"

namespace shardload {

// Rows of a formula's matrix, or of a block of it that begins at (`row`, `column`).
struct Block {
  const std::byte* source;
  int64_t source_stride;
  Element from;
  std::byte* target;
  int64_t target_stride;
  Element to;
  int64_t row, column, rows, columns;
};

// Along one dimension: `size` elements share a scale, and `skipped` of the first lie outside.
struct Groups {
  int64_t size = 1, skipped = 0;
  int64_t of(int64_t index) const { return (index + skipped) / size; }
};

// It owns copies of its operands. The methods that take them throw std::invalid_argument unless
// they fit the matrix.
class Formula {
 public:
  using Floats = std::span<const float>;

  Formula(int64_t rows, int64_t columns);

  // For a source of kByte. A code of 4 or 8 bits stands for `(code ^ flip) - offset`.
  void set_integers(int bits, int flip, int offset);
  // Row-major grids with a value for each group. `zero` and `bias` may be empty.
  void set_grids(Groups rows, Groups columns, Floats scale, Floats zero, Floats bias);
  // Row-major [rows, rank] and [rank, columns].
  void add_product(Floats up, Floats down, float alpha);

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int64_t values_per_code(Element from) const { return from == Element::kByte ? 8 / bits_ : 1; }
  static bool converts(Element from, Element to);

  // Tells `extremes` of results that are not ordinary. It owns nothing that needs a destructor.
  void apply(const Block& block, Extremes& extremes) const;

 private:
  struct Product {
    int64_t rank;
    float alpha;
    std::vector<float> up, down;  // Padded, and in the order in which tiles read them.
  };

  void decode(Element from, const std::byte* codes, float* values, int64_t count) const;
  void rescale(float* values, int64_t row, int64_t column, int64_t count) const;

  int64_t rows_, columns_;
  int bits_ = 8, flip_ = 0, offset_ = 0;
  Groups row_groups_, column_groups_;
  std::vector<float> scale_, zero_, bias_;
  std::vector<Product> products_;
};

}  // namespace shardload

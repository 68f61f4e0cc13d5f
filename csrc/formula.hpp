// Arithmetic on a matrix on its way from the source to the target, in float32 and in the cache:
//   (codes - zero) * scale * times + bias, plus any number of products alpha * up @ down.
// DoRA then gives each row a length.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "coding.hpp"
#include "products.hpp"
#include "value_stats.hpp"

namespace shardload {

// Whole rows of a formula's matrix, from `row` on. Each has `run` elements in the source.
struct Block {
  const std::byte* source;
  int64_t source_stride;
  Element from;
  std::byte* target;
  int64_t target_stride;
  Element to;
  int64_t row, rows, run;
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

  // For a source of kByte, whose rows have `skipped` codes before those of the matrix.
  void set_coding(const Coding& coding, int64_t skipped);
  // Row-major grids with a value for each group. `zero` and `bias` may be empty. Unless `order` is
  // empty, it has each column's group.
  void set_grids(Groups rows, Groups columns, Floats scale, Floats zero, Floats bias, Floats order,
                 float times);
  // Row-major [rows, rank] and [rank, columns].
  void add_product(Floats up, Floats down, float alpha);
  // After the products, each row is scaled to its length. Only `count` columns from `first` on are
  // then written, since a rank may hold a part of each row.
  void set_lengths(Floats lengths, int64_t first, int64_t count);

  int64_t rows() const { return rows_; }
  int64_t columns() const { return lengths_.empty() ? columns_ : kept_; }  // Of the result.
  // Whether it makes its rows, as `to`, from `run` elements of `from`.
  bool converts(Element from, int64_t run, Element to) const;

  // Tells `out_of_range` of results that are not ordinary. It owns nothing that needs a destructor.
  void apply(const Block& block, Extremes& out_of_range) const;
  // For a source that is in memory already. It shares the rows among up to `threads` threads.
  // If `transposed`, the rows of the target get the columns of the matrix.
  Extremes apply_now(const Block& block, bool transposed, int64_t threads) const;

 private:
  void apply_products(const Block& block, Extremes& out_of_range) const;
  void decode(const Block& block, int64_t row, int64_t column, float* values, int64_t count) const;
  void rescale(float* values, int64_t row, int64_t column, int64_t count) const;

  int64_t rows_, columns_;
  std::optional<Coding> coding_;
  int64_t skipped_ = 0, grid_width_ = 0;
  float times_ = 1;
  Groups row_groups_, column_groups_;
  std::vector<float> scale_, zero_, bias_;
  std::vector<int32_t> order_;
  std::vector<Product> products_;
  std::vector<float> lengths_;
  int64_t first_kept_ = 0, kept_ = 0;
};

}  // namespace shardload

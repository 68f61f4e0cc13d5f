// Arithmetic on a matrix on its way from the source to the target, in float32 and in the cache:
// its decoded values, plus any number of products alpha * up @ down. DoRA then gives each row a
// length.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "matrix.hpp"
#include "products.hpp"

namespace shardload {

// It owns copies of its factors. The methods that take them throw std::invalid_argument unless
// they fit the matrix.
class Formula {
 public:
  using Floats = std::span<const float>;

  explicit Formula(Matrix matrix) : matrix_(std::move(matrix)) {}

  // Row-major [rows, rank] and [rank, columns].
  void add_product(Floats up, Floats down, float alpha);
  // The factor that would give a row its length after the first `measured` products scales it after
  // the first `scaled`. Only `count` columns from `first` on are written, since a rank may hold a
  // part of each row.
  void set_lengths(Floats lengths, int64_t first, int64_t count, size_t measured, size_t scaled);

  // Of the result.
  int64_t rows() const { return matrix_.rows(); }
  int64_t columns() const { return lengths_.empty() ? matrix_.columns() : kept_; }

  // For codes that come from a file, a few rows at a time. `codes` has the extent of them all.
  bool streams(const Stored& codes, Element to) const;
  // Those may be cut only at multiples of this many rows.
  int64_t rows_in_a_period() const;
  // The first and the count of the result's rows that some rows of codes write first.
  std::pair<int64_t, int64_t> rows_begun_by(int64_t first, int64_t count) const;
  // `target` is the whole result's. It tells `out_of_range` of values that are not ordinary, and
  // owns nothing that needs a destructor.
  void apply(const Stored& codes, const Target& target, Extremes& out_of_range) const;

  // For a matrix that has all its sources. Throws std::invalid_argument if it does not.
  Extremes apply_now(const Target& target, const Threads& threads) const;

 private:
  Area area_of_codes(int64_t first, int64_t count) const;
  void write_rows(int64_t first, int64_t count, const Sources& sources, const Target& target,
                  Extremes& out_of_range) const;

  Matrix matrix_;
  std::vector<Product> products_;
  std::vector<float> lengths_;
  int64_t first_kept_ = 0, kept_ = 0;
  size_t measured_ = 0, scaled_ = 0;
};

}  // namespace shardload

// Low-rank updates. They have a file of their own because only they may fuse a multiplication with
// an addition: dequantizing must round twice, as torch does.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

namespace shardload {

// A tile of float32 results, which stays in the first-level cache.
constexpr int64_t kUpdateRows = 12, kUpdateColumns = 512;
constexpr int64_t kPanelColumns = 32;

// `alpha * up @ down`, for a matrix of `rows` and `columns`. Its copies share their factors.
class Product {
 public:
  // Row-major [rows, rank] and [rank, columns], whose sizes the caller has checked.
  Product(std::span<const float> up, std::span<const float> down, int64_t rank, float alpha);

  // Adds the part at (`row`, `column`) to kUpdateRows rows of `count` values, rounded up to whole
  // panels. The column is the first of a panel.
  void add_to(float* tile, int64_t stride, int64_t row, int64_t column, int64_t count) const;

 private:
  int64_t rank_;
  float alpha_;
  bool in_pairs_;  // Each float of the factors then holds two bfloat16, and the rank counts those.
  std::shared_ptr<float[]> up_, down_;  // Padded; `down_` is [panels, rank, kPanelColumns].
};

double sum_of_squares(const float* values, int64_t count);
void multiply(float* values, int64_t count, float factor);

}  // namespace shardload

#include "products.hpp"

#include "elements.hpp"

namespace shardload {
namespace {

// With kTileRows, two of these for each row fill the sixteen registers of AVX2. Never deduce
// this type with `auto`, which would forget that it need not be aligned.
typedef float Lanes __attribute__((vector_size(32), aligned(4), may_alias));

SHARDLOAD_VECTORISED void add_panels(Tile& tile, const float* up, const float* down, int64_t rank,
                                     int64_t panels, float alpha) {
  for (int64_t panel = 0; panel < panels; ++panel) {
    Lanes left[kTileRows] = {}, right[kTileRows] = {};
    const Lanes* factors = reinterpret_cast<const Lanes*>(down + panel * rank * kPanelColumns);
    for (int64_t k = 0; k < rank; ++k) {
      const Lanes a = factors[2 * k], b = factors[2 * k + 1];
#pragma GCC unroll 6
      for (int64_t row = 0; row < kTileRows; ++row) {
        left[row] += up[row * rank + k] * a;
        right[row] += up[row * rank + k] * b;
      }
    }
#pragma GCC unroll 6
    for (int64_t row = 0; row < kTileRows; ++row) {
      Lanes* values = reinterpret_cast<Lanes*>(tile[row] + panel * kPanelColumns);
      values[0] += alpha * left[row];
      values[1] += alpha * right[row];
    }
  }
}

}  // namespace

void add_product(Tile& tile, const float* up, const float* down, int64_t rank, int64_t panels,
                 float alpha) {
  add_panels(tile, up, down, rank, panels, alpha);
}

}  // namespace shardload

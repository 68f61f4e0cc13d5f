// The inner loop of a low-rank update. It has a file of its own because only it may fuse a
// multiplication with an addition: dequantizing must round twice, as torch does.
#pragma once

#include <cstdint>

namespace shardload {

// A tile of float32 results, which stays in the first-level cache.
constexpr int64_t kTileRows = 6, kTileColumns = 1024;
constexpr int64_t kPanelColumns = 16;
using Tile = float[kTileRows][kTileColumns + kPanelColumns];  // Padded against cache conflicts.

// `tile += alpha * up @ down`. `up` is [kTileRows, rank], and `down` [panels, rank, kPanelColumns].
void add_product(Tile& tile, const float* up, const float* down, int64_t rank, int64_t panels,
                 float alpha);

}  // namespace shardload

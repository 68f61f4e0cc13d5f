// What tells the GPU's kernel how to scatter a slot. It travels at the end of the slot.
#pragma once

#include <cstdint>
#include <vector>

#include "table.hpp"

namespace shardload {

// A thread of the kernel moves a group at once: this many bytes, or with a cast this many floats.
// Where a part is not aligned for that, a group is one byte or one float.
constexpr int64_t kAlignedBytes = 16, kAlignedFloats = 8;
constexpr int64_t kTileGroups = 512;  // What one program of the kernel moves.

// loader/transfer/cuda/kernels.py reads these fields by their position. Lengths count groups.
struct Descriptor {
  int64_t first_tile;  // How many tiles the descriptors before this one have.
  int64_t source;      // Bytes from the start of the staging.
  int64_t target;      // An address on the device.
  int64_t groups;
  int64_t run, stride;  // The length of a row of the target, and the step to the next.
  int64_t aligned;
  Element from, to;  // Both kByte for a copy that needs no cast.
};

struct Descriptors {
  std::vector<Descriptor> rows;
  int64_t tiles = 0;
  bool has_casts = false;

  // The source of `scatter` is dense, and aligned in the staging.
  void add(const Copy& scatter, Buffer target);
};

}  // namespace shardload

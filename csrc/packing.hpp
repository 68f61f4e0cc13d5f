// For targets that are reached through a ring of slots: which bytes travel in which. No I/O.
#pragma once

#include <cstdint>
#include <vector>

#include "table.hpp"

namespace shardload {

// Of staged parts in the staging, which lets a kernel move this many bytes at a time.
constexpr int64_t kStagedAlignment = 16;

struct SlotSizes {
  int64_t slot;        // It begins on a page.
  int64_t descriptor;  // The room to leave at the end for each staged part.
  int64_t direct;      // Contiguous parts without a cast that are this large are not staged.
};

// One transfer from a slot: to a buffer, or with kNone to the staging.
struct Send {
  int64_t slot_offset, buffer, target_offset, bytes;
};

// The load of one slot.
struct Cargo {
  std::vector<Copy> fills;  // From the sources to the slot, which is buffer 0.
  std::vector<Send> sends;
  std::vector<Copy> scatters;  // From the staging, where each is dense, to the buffers.
  int64_t end = 0;             // Of the data, aligned. The descriptors may follow.
};

// Fills slots in the table's order, and cuts a copy wherever a slot ends. The table's bounds have
// been checked, and it has no formulas.
std::vector<Cargo> pack(const Table& table, const SlotSizes& sizes);

}  // namespace shardload

// For targets that are reached through a ring of slots: which bytes travel in which. No I/O.
#pragma once

#include <cstdint>
#include <vector>

#include "descriptors.hpp"
#include "table.hpp"

namespace shardload {

struct Packing {
  int64_t slot;    // It begins on a page.
  int64_t direct;  // Contiguous parts without a cast that are this large are not staged.
  bool for_direct_reads;
};

// One transfer from a slot: to a buffer, or with kNone to the staging.
struct Send {
  int64_t slot_offset, buffer, target_offset, bytes;
};

// The load of one slot.
struct PackedSlot {
  std::vector<Copy> fills;  // From the sources to the slot, which is buffer 0.
  std::vector<Send> sends;
  std::vector<Copy> scatters;  // From the staging, where each is dense, to the buffers.
  Descriptors descriptors;     // Of those.
  int64_t end = 0;  // Of the data, in the slot and the staging. The descriptors fit after.
};

// Fills slots in the table's order, and cuts a copy wherever a slot ends. The table's bounds have
// been checked, and it has no formulas.
std::vector<PackedSlot> pack(const Table& table, const Packing& packing);

}  // namespace shardload

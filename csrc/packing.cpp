#include "packing.hpp"

#include <algorithm>
#include <stdexcept>

#include "worker.hpp"

namespace shardload {
namespace {

// The first number from `least` on that is `phase` more than a multiple of `step`.
int64_t next(int64_t least, int64_t step, int64_t phase = 0) {
  return least + ((phase - least) % step + step) % step;
}

class Packer {
 public:
  Packer(std::span<const Buffer> buffers, const Packing& packing)
      : buffers_(buffers), packing_(packing) {}

  void add(Copy rest) {
    const int64_t written = rest.run * element_size(rest.to);
    const bool direct = rest.from == rest.to && (rest.rows == 1 || rest.target_stride == written) &&
                        rest.rows * written >= packing_.direct;
    while (rest.rows > 0 && rest.run > 0) {
      const int64_t offset = place_for(rest, direct), room = room_at(offset);
      if (const int64_t rows = std::min(rest.rows, room / rest.source_run()); rows > 0) {
        Copy part = rest;
        part.rows = rows;
        put(part, offset, direct);
        skip_rows(rest, rows);
      } else if (rest.rows > 1 && slot_.fills.empty()) {  // Rows that are longer than a slot.
        Copy row = rest;
        row.rows = 1;
        add(row);
        skip_rows(rest, 1);
      } else {
        // Whole groups, so that the rest stays aligned.
        const int64_t run = room / element_size(rest.from) / kAlignedBytes * kAlignedBytes;
        if (rest.rows == 1 && run > 0) {
          Copy part = rest;
          part.run = run;
          put(part, offset, direct);
          rest.source_offset += run * element_size(rest.from);
          rest.target_offset += run * element_size(rest.to);
          rest.run -= run;
        }
        close_slot();
      }
    }
  }

  std::vector<PackedSlot> finish() {
    if (!slot_.fills.empty()) close_slot();
    return std::move(slots_);
  }

 private:
  static void skip_rows(Copy& copy, int64_t rows) {
    if ((copy.rows -= rows) == 0) return;
    copy.source_offset += rows * copy.source_stride;
    copy.target_offset += rows * copy.target_stride;
  }

  // The transfer to the staging that the next part could join.
  Send* staging_send() {
    const bool has_one = !slot_.sends.empty() && slot_.sends.back().buffer == kNone;
    return has_one ? &slot_.sends.back() : nullptr;
  }

  int64_t place_for(const Copy& copy, bool direct) {
    // As far into a page as it is in its file, so that a direct read can bring it.
    const bool is_large = std::min(copy.source_run(), packing_.slot) >= kSmallestInPlace;
    if (packing_.for_direct_reads && copy.rows == 1 && is_large)
      return next(used_, kDirectAlignment, copy.source_offset);
    // Rows that begin within a line of the cache are slow to write past it.
    const Send* send = direct ? nullptr : staging_send();
    return next(used_, kLineBytes, send ? send->slot_offset % kAlignedBytes : 0);
  }

  int64_t room_at(int64_t offset) const {
    const int64_t descriptors = sizeof(Descriptor) * (slot_.scatters.size() + 1);
    const int64_t taken = std::max(offset, next(staged_, kAlignedBytes) + kAlignedBytes);
    return std::max<int64_t>(0, packing_.slot - descriptors - kAlignedBytes - taken);
  }

  void put(const Copy& part, int64_t offset, bool direct) {
    const int64_t bytes = part.rows * part.source_run();
    Copy& fill = slot_.fills.emplace_back(part);
    fill.buffer = 0, fill.target_offset = offset, fill.target_stride = part.source_run();
    fill.to = part.from;
    used_ = offset + bytes;
    if (direct) return slot_.sends.push_back({offset, part.buffer, part.target_offset, bytes});

    Send* send = staging_send();
    if (!send || (offset - send->slot_offset) % kAlignedBytes)
      send = &slot_.sends.emplace_back(Send{offset, kNone, next(staged_, kAlignedBytes), 0});
    send->bytes = used_ - send->slot_offset;
    staged_ = send->target_offset + send->bytes;
    Copy& scatter = slot_.scatters.emplace_back(part);
    scatter.source_offset = staged_ - bytes, scatter.source_stride = part.source_run();
    slot_.descriptors.add(scatter, buffers_[part.buffer]);
  }

  void close_slot() {
    slot_.end = next(std::max(used_, staged_), kAlignedBytes);
    slots_.push_back(std::move(slot_));
    slot_ = {}, used_ = staged_ = 0;
  }

  const std::span<const Buffer> buffers_;
  const Packing packing_;
  std::vector<PackedSlot> slots_;
  PackedSlot slot_;
  int64_t used_ = 0, staged_ = 0;  // Of the slot, and of the staging, which has the same size.
};

}  // namespace

std::vector<PackedSlot> pack(const Table& table, const Packing& packing) {
  if (packing.slot < 1024)
    throw std::invalid_argument("a slot needs room for data beside a descriptor");
  Packer packer(table.buffers, packing);
  for (const Copy& copy : table.copies) packer.add(copy);
  return packer.finish();
}

}  // namespace shardload

// The inner loops. Each finds the largest magnitude while it has the values in its registers.
#pragma once

#include "elements.hpp"

namespace shardload {

constexpr int64_t kLineBytes = 64;  // Of the cache.

// Moves `count` elements; neither side needs alignment. Returns the bits of the largest magnitude
// in the source, or 0 for kByte. It prefetches what lies `ahead` bytes further on in the source.
using Mover = uint64_t (*)(const std::byte* source, std::byte* target, int64_t count,
                           int64_t ahead);

enum class Writes {
  kNone,       // Only look at the source.
  kCached,     // For fresh pages, which the kernel has just zeroed into the cache.
  kStreaming,  // Past the cache, for memory that a device reads next. Call `flush_writes` after.
};

// Null where there is no such conversion.
Mover find_mover(Element from, Element to, Writes writes);

void flush_writes();

}  // namespace shardload

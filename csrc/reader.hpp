// The ways to get at a file's bytes, and the choice between them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>

#include "mapping.hpp"
#include "table.hpp"

namespace shardload {

enum class ReadPath {
  kCached,  // From the memory map, with the range already in the page cache.
  kMap,     // From the memory map, whose faults fill the page cache in large blocks.
  kRead,    // Large reads through the page cache, for file systems whose faults are slow.
  kDirect,  // Large reads past the page cache.
};

struct ReadError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A thread's room for the bytes of one task, aligned for direct reads.
class Scratch {
 public:
  Scratch() = default;
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  std::byte* data();

 private:
  std::byte* data_ = nullptr;
};

class Reader {
 public:
  // `cold_path` is for ranges that are not cached; with `forced`, for all. Where the file system
  // turns it down, the next safest one is taken.
  Reader(const File& file, ReadPath cold_path, bool forced);
  ~Reader();
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  ReadPath choose(const Task& task) const;

  // Only where `choose` gave kCached or kMap.
  const Mapping& mapping() const { return *mapping_; }

  void read(int64_t offset, std::byte* target, int64_t size) const;

  // Reads a task's range, and returns its first byte. Null if the file system refuses.
  const std::byte* read_direct(const Task& task, Scratch& scratch) const;

 private:
  const File file_;
  ReadPath cold_path_;
  const bool forced_;
  std::optional<Mapping> mapping_;
  int direct_descriptor_ = -1;
};

// Network and FUSE file systems, where every page fault is a round trip.
bool has_slow_faults(int descriptor);

}  // namespace shardload

// The places where bytes lie, the ways to get at them, and the choice between those.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "mapping.hpp"
#include "table.hpp"

namespace shardload {

enum class ReadPath {
  kCached,  // From the memory map, with the range already in the page cache.
  kMap,     // From the memory map, whose faults fill the page cache in large blocks.
  kRead,    // Large reads through the page cache, for file systems whose faults are slow.
  kDirect,  // Large reads past the page cache.
  kMemory,  // From memory that the caller owns.
  kFill,    // By a function of the caller's.
};
constexpr size_t kReadPaths = static_cast<size_t>(ReadPath::kFill) + 1;

constexpr bool is_viewed(ReadPath path) {
  return path == ReadPath::kCached || path == ReadPath::kMap || path == ReadPath::kMemory;
}
constexpr bool waits(ReadPath path) {
  return path != ReadPath::kCached && path != ReadPath::kMemory;
}

// Direct reads begin and end at multiples of this, in the file and in memory.
constexpr int64_t kDirectAlignment = 4096;

constexpr size_t kReadsInFlight = 8;  // They keep a fast disk busy.

struct ReadError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Any thread may call its methods. They throw ReadError.
class Source {
 public:
  explicit Source(int64_t size) : size_(size) {}
  virtual ~Source() = default;
  int64_t size() const { return size_; }

  virtual ReadPath choose(const Task& task) const = 0;
  // How many threads are worth having, on a path that waits.
  virtual size_t in_flight() const { return kReadsInFlight; }

  // For viewed paths. Calls `use` with the first byte of the source. A failure leaves `use` by a
  // long jump, so it must own nothing that needs a destructor.
  virtual void view(const Task&, const std::function<void(const std::byte*)>&) const {}
  // Takes what was viewed out of the resident set.
  virtual void release(int64_t /*begin*/, int64_t /*end*/) const {}

  // For the others. Fills `parts`, one after the other, from `offset` on. Only `needed` of those
  // bytes must exist. False if a direct read is refused.
  virtual bool read(ReadPath, int64_t /*offset*/, std::span<iovec>, int64_t /*needed*/) const {
    return false;
  }

 private:
  const int64_t size_;
};

// What has been viewed, and still counts as this process's memory. Each release interrupts all
// cores that run the process, so it is done for several tasks at once.
class MappedRanges {
 public:
  void add(const Source& source, const Task& task);
  MappedRanges take_if_full();
  void release() const;

 private:
  struct Range {
    const Source* source;
    int64_t begin, end;
  };
  std::vector<Range> ranges_;
  int64_t bytes_ = 0;
};

// Network and FUSE file systems, where every page fault is a round trip.
bool has_slow_faults(int descriptor);

// `cold_path` is for ranges that are not cached; with `forced`, for all. Where the file system
// turns it down, the next safest one is taken.
std::unique_ptr<Source> file_source(const File& file, ReadPath cold_path, bool forced);

// What the caller's map of that file shows, with any changes that were made to it.
std::unique_ptr<Source> mapped_source(int descriptor, std::shared_ptr<Mapping> mapping);

std::unique_ptr<Source> memory_source(std::span<const std::byte> memory);

// Fills the whole buffer from an offset on, or throws.
using Filler = std::function<void(int64_t, Buffer)>;
std::unique_ptr<Source> filled_source(int64_t size, Filler fill, size_t in_flight);

// A file on a server, of which some blocks have been fetched. Each has a number in `blocks`, which
// is 0 for one that is absent. The caller changes those only while no task runs. `fill` brings
// whatever is absent or damaged.
constexpr int64_t kBlockBytes = 64 << 10;
using Blocks = std::span<const uint64_t>;

// The numbers are the blocks' addresses.
std::unique_ptr<Source> buffered_source(int64_t size, Blocks blocks, Filler fill);

// The numbers are checksums, and the blocks lie at their own offsets in `file`.
std::unique_ptr<Source> cached_source(const File& file, Blocks blocks, uint64_t seed, Filler fill);

// Never 0. The seed of a block is that of its file plus its number.
uint64_t checksum(std::span<const std::byte> block, uint64_t seed);

}  // namespace shardload

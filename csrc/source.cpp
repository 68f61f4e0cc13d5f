#include "source.hpp"

#include <fcntl.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <optional>
#include <string>
#include <system_error>
#include <utility>

#include "elements.hpp"
#include "pages.hpp"

namespace shardload {
namespace {

constexpr int64_t kMostMappedBytes = 24 << 20;
constexpr int64_t kShortQuarter = 16 << 10;  // The pages of so short a task come and go together.

// Reads until `needed` bytes have come, and uses `parts` up. Returns 0, or the error number.
int read_at_least(int descriptor, int64_t offset, std::span<iovec> parts, int64_t needed) {
  for (const int64_t end = offset + needed; offset < end;) {
    ssize_t count = preadv(descriptor, parts.data(), parts.size(), offset);
    if (count < 0 && errno != EINTR) return errno;
    if (count == 0) throw ReadError("it shrank during the load");
    while (count > 0) {
      iovec& part = parts.front();
      const size_t used = std::min<size_t>(count, part.iov_len);
      part = {static_cast<std::byte*>(part.iov_base) + used, part.iov_len - used};
      if (part.iov_len == 0) parts = parts.subspan(1);
      offset += used, count -= used;
    }
  }
  return 0;
}

class FileSource : public Source {
 public:
  FileSource(const File& file, ReadPath cold_path, bool forced)
      : Source(file.size), descriptor_(file.descriptor), cold_path_(cold_path), forced_(forced) {
    if (!forced && has_slow_faults(descriptor_)) {
      cold_path_ = ReadPath::kRead;
      return;
    }
    if (cold_path_ == ReadPath::kDirect) {
      // O_DIRECT belongs to the open file, which a duplicate would share with the caller.
      const std::string same_file = "/proc/self/fd/" + std::to_string(descriptor_);
      direct_descriptor_ = open(same_file.c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC);
      if (direct_descriptor_ < 0) cold_path_ = ReadPath::kMap;
    }
    if (forced && cold_path_ != ReadPath::kMap) return;
    mapping_ = std::make_shared<Mapping>(file);
    if (!mapping_->usable()) mapping_.reset();
    if (!mapping_ && cold_path_ == ReadPath::kMap) cold_path_ = ReadPath::kRead;
  }

  FileSource(int descriptor, std::shared_ptr<Mapping> mapping)
      : Source(mapping->size()),
        descriptor_(descriptor),
        cold_path_(ReadPath::kMap),
        forced_(false),
        mapping_(std::move(mapping)) {}

  ~FileSource() override {
    if (direct_descriptor_ >= 0) close(direct_descriptor_);
  }

  ReadPath choose(const Task& task) const override {
    if (forced_ || !mapping_) return cold_path_;
    // Two samples: asking about every page would cost a tenth of a warm load.
    const int64_t quarter = (task.end - task.begin) / 4;
    const bool cached =
        mapping_->is_cached(descriptor_, task.begin + quarter) &&
        (quarter < kShortQuarter || mapping_->is_cached(descriptor_, task.end - 1 - quarter));
    return cached ? ReadPath::kCached : cold_path_;
  }

  void view(const Task&, const std::function<void(const std::byte*)>& use) const override {
    if (!mapping_->guard([&] { use(mapping_->data()); }))
      throw ReadError("it shrank during the load, or its disk failed");
  }

  void release(int64_t begin, int64_t end) const override { mapping_->release(begin, end); }

  bool read(ReadPath path, int64_t offset, std::span<iovec> parts, int64_t needed) const override {
    if (path == ReadPath::kDirect) return !read_at_least(direct_descriptor_, offset, parts, needed);
    if (const int error = read_at_least(descriptor_, offset, parts, needed))
      throw ReadError(std::generic_category().message(error));
    return true;
  }

 private:
  const int descriptor_;
  ReadPath cold_path_;
  const bool forced_;
  std::shared_ptr<Mapping> mapping_;
  int direct_descriptor_ = -1;
};

class MemorySource : public Source {
 public:
  explicit MemorySource(std::span<const std::byte> memory)
      : Source(memory.size()), data_(memory.data()) {}
  ReadPath choose(const Task&) const override { return ReadPath::kMemory; }
  void view(const Task&, const std::function<void(const std::byte*)>& use) const override {
    use(data_);
  }

 private:
  const std::byte* const data_;
};

class FilledSource : public Source {
 public:
  FilledSource(int64_t size, Filler fill, size_t in_flight)
      : Source(size), fill_(std::move(fill)), in_flight_(in_flight) {}
  ReadPath choose(const Task&) const override { return ReadPath::kFill; }
  size_t in_flight() const override { return in_flight_; }
  bool read(ReadPath, int64_t offset, std::span<iovec> parts, int64_t) const override {
    for (const iovec& part : parts) {
      fill_(offset, {static_cast<std::byte*>(part.iov_base), part.iov_len});
      offset += part.iov_len;
    }
    return true;
  }

 private:
  const Filler fill_;
  const size_t in_flight_;
};

class BufferedSource : public FilledSource {
 public:
  BufferedSource(int64_t size, Blocks addresses, Filler fill)
      : FilledSource(size, std::move(fill), 0), addresses_(addresses) {}

  ReadPath choose(const Task& task) const override {
    for (int64_t block = task.begin / kBlockBytes; block * kBlockBytes < task.end; ++block) {
      if (!addresses_[block] || origin(block) != origin(task.begin / kBlockBytes))
        return ReadPath::kFill;
    }
    return ReadPath::kMemory;
  }

  void view(const Task& task, const std::function<void(const std::byte*)>& use) const override {
    use(reinterpret_cast<const std::byte*>(origin(task.begin / kBlockBytes)));
  }

 private:
  // Where the file would begin, if all of it lay around this block.
  uintptr_t origin(int64_t block) const { return addresses_[block] - block * kBlockBytes; }

  const Blocks addresses_;
};

class CachedSource : public FilledSource {
 public:
  CachedSource(const File& file, Blocks sums, uint64_t seed, Filler fill)
      : FilledSource(file.size, std::move(fill), kReadsInFlight),
        descriptor_(file.descriptor),
        mapping_(file),
        sums_(sums),
        seed_(seed),
        is_sound_(sums.size()) {}

  // The check leaves the bytes in the processor's cache, where the move finds them.
  ReadPath choose(const Task& task) const override {
    if (!mapping_.usable()) return ReadPath::kFill;
    const bool was_cached = mapping_.is_cached(descriptor_, (task.begin + task.end) / 2);
    int64_t block = task.begin / kBlockBytes;
    mapping_.guard([&] {
      while (block * kBlockBytes < task.end && is_sound(block)) ++block;
    });
    if (block * kBlockBytes < task.end) return ReadPath::kFill;
    return was_cached ? ReadPath::kCached : ReadPath::kMap;
  }

  void view(const Task&, const std::function<void(const std::byte*)>& use) const override {
    if (!mapping_.guard([&] { use(mapping_.data()); }))
      throw ReadError("its copy in the cache shrank during the load, or that disk failed");
  }

  void release(int64_t begin, int64_t end) const override { mapping_.release(begin, end); }

 private:
  bool is_sound(int64_t block) const {
    if (is_sound_[block] || !sums_[block]) return is_sound_[block];
    const int64_t begin = block * kBlockBytes;
    const size_t length = std::min(kBlockBytes, size() - begin);
    return is_sound_[block] =
               checksum({mapping_.data() + begin, length}, seed_ + block) == sums_[block];
  }

  const int descriptor_;
  const Mapping mapping_;
  const Blocks sums_;
  const uint64_t seed_;
  mutable std::vector<std::atomic<bool>> is_sound_;
};

Blocks covering(int64_t size, Blocks blocks) {
  if (size < 0 || std::ssize(blocks) != (size + kBlockBytes - 1) / kBlockBytes)
    throw std::invalid_argument("every block needs a number");
  return blocks;
}

}  // namespace

bool has_slow_faults(int descriptor) {
  constexpr uint32_t kRemote[] = {
      0x6969,      // NFS
      0x65735546,  // FUSE, with virtiofs and the object-store mounts
      0xff534d42,  // CIFS
      0xfe534d42,  // SMB2
      0x00c36400,  // Ceph
      0x01021997,  // 9p
      0x0bd00bd0,  // Lustre
      0x47504653,  // GPFS
      0x19830326,  // BeeGFS
  };
  struct statfs status;
  return fstatfs(descriptor, &status) == 0 &&
         std::ranges::count(kRemote, static_cast<uint32_t>(status.f_type)) > 0;
}

void MappedRanges::add(const Source& source, const Task& task) {
  bytes_ += task.end - task.begin + kHugePage;  // A fault maps the pages around it too.
  if (ranges_.empty() || ranges_.back().source != &source)
    ranges_.push_back({&source, task.begin, task.end});
  Range& range = ranges_.back();
  range = {&source, std::min(range.begin, task.begin), std::max(range.end, task.end)};
}

MappedRanges MappedRanges::take_if_full() {
  return bytes_ < kMostMappedBytes ? MappedRanges{} : std::exchange(*this, {});
}

void MappedRanges::release() const {
  for (const Range& range : ranges_) range.source->release(range.begin, range.end);
}

std::unique_ptr<Source> file_source(const File& file, ReadPath cold_path, bool forced) {
  if (cold_path != ReadPath::kMap && cold_path != ReadPath::kRead && cold_path != ReadPath::kDirect)
    throw std::invalid_argument("a file needs a path for its cold ranges");
  return std::make_unique<FileSource>(file, cold_path, forced);
}

std::unique_ptr<Source> mapped_source(int descriptor, std::shared_ptr<Mapping> mapping) {
  return std::make_unique<FileSource>(descriptor, std::move(mapping));
}

std::unique_ptr<Source> memory_source(std::span<const std::byte> memory) {
  return std::make_unique<MemorySource>(memory);
}

std::unique_ptr<Source> buffered_source(int64_t size, Blocks blocks, Filler fill) {
  return std::make_unique<BufferedSource>(size, covering(size, blocks), std::move(fill));
}

std::unique_ptr<Source> cached_source(const File& file, Blocks blocks, uint64_t seed, Filler fill) {
  return std::make_unique<CachedSource>(file, covering(file.size, blocks), seed, std::move(fill));
}

// Fletcher's four running sums of 32-bit words, in eight lanes. It keeps up with the memory.
SHARDLOAD_VECTORISED uint64_t checksum(std::span<const std::byte> block, uint64_t seed) {
  constexpr size_t kLanes = 8, kStep = kLanes * sizeof(uint32_t), kAhead = 4096;
  using Words = uint32_t __attribute__((vector_size(kStep)));
  using Sums = uint64_t __attribute__((vector_size(2 * kStep)));
  Sums a = {}, b = {}, c = {}, d = {};
  Words words;
  const size_t whole = block.size() - block.size() % kStep;
  for (size_t at = 0; at < whole; at += kStep) {
    __builtin_prefetch(block.data() + at + kAhead);
    std::memcpy(&words, block.data() + at, kStep);
    d += c += b += a += __builtin_convertvector(words, Sums);
  }
  const auto mix = [&seed](uint64_t value) {
    seed = (seed ^ value) * 0x9e3779b97f4a7c15;
    seed ^= seed >> 32;
  };
  mix(block.size());
  for (size_t lane = 0; lane < kLanes; ++lane)
    mix(a[lane]), mix(b[lane]), mix(c[lane]), mix(d[lane]);
  for (const std::byte last : block.subspan(whole)) mix(static_cast<uint64_t>(last));
  return seed ? seed : 1;
}

std::unique_ptr<Source> filled_source(int64_t size, Filler fill, size_t in_flight) {
  return std::make_unique<FilledSource>(size, std::move(fill), in_flight);
}

}  // namespace shardload

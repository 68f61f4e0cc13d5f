#include "source.hpp"

#include <fcntl.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <string>
#include <system_error>
#include <utility>

#include "pages.hpp"

namespace shardload {
namespace {

constexpr int64_t kMostMappedBytes = 24 << 20;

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
    if (!mapping_.emplace(file).usable()) mapping_.reset();
    if (!mapping_ && cold_path_ == ReadPath::kMap) cold_path_ = ReadPath::kRead;
  }

  ~FileSource() override {
    if (direct_descriptor_ >= 0) close(direct_descriptor_);
  }

  ReadPath choose(const Task& task) const override {
    if (forced_ || !mapping_) return cold_path_;
    // Two samples: asking about every page would cost a tenth of a warm load.
    const int64_t quarter = (task.end - task.begin) / 4;
    const bool cached =
        mapping_->is_cached(task.begin + quarter) && mapping_->is_cached(task.end - 1 - quarter);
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
  std::optional<Mapping> mapping_;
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

std::unique_ptr<Source> memory_source(std::span<const std::byte> memory) {
  return std::make_unique<MemorySource>(memory);
}

std::unique_ptr<Source> filled_source(int64_t size, Filler fill, size_t in_flight) {
  return std::make_unique<FilledSource>(size, std::move(fill), in_flight);
}

}  // namespace shardload

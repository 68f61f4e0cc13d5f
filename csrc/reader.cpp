#include "reader.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <string>
#include <system_error>

#include "pages.hpp"

namespace shardload {
namespace {

constexpr int64_t kDirectAlignment = 4096;
constexpr size_t kScratchBytes = kTaskBytes + 2 * kDirectAlignment;

// Reads until `needed` of the `size` bytes have come. Returns 0, or the error number.
int read_at_least(int descriptor, int64_t offset, std::byte* target, int64_t needed, int64_t size) {
  for (int64_t done = 0; done < needed;) {
    const ssize_t count = pread(descriptor, target + done, size - done, offset + done);
    if (count < 0 && errno != EINTR) return errno;
    if (count == 0) throw ReadError("it shrank during the load");
    done += std::max<ssize_t>(count, 0);
  }
  return 0;
}

}  // namespace

Scratch::~Scratch() {
  if (data_) munmap(data_, kScratchBytes + kHugePage);
}

std::byte* Scratch::data() {
  if (!data_) {
    void* address = mmap(nullptr, kScratchBytes + kHugePage, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<std::byte*>(address);
    // On huge pages a direct read is one request to the disk, not a list of a thousand pages.
    prefer_huge_pages({data(), kTaskBytes});
  }
  return data_ + -reinterpret_cast<uintptr_t>(data_) % kHugePage;
}

Reader::Reader(const File& file, ReadPath cold_path, bool forced)
    : file_(file), cold_path_(cold_path), forced_(forced) {
  if (!forced && has_slow_faults(file.descriptor)) {
    cold_path_ = ReadPath::kRead;
    return;
  }
  if (cold_path_ == ReadPath::kDirect) {
    // O_DIRECT belongs to the open file, which a duplicate would share with the caller.
    const std::string same_file = "/proc/self/fd/" + std::to_string(file.descriptor);
    direct_descriptor_ = open(same_file.c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC);
    if (direct_descriptor_ < 0) cold_path_ = ReadPath::kMap;
  }
  if (forced && cold_path_ != ReadPath::kMap) return;
  if (!mapping_.emplace(file).usable()) mapping_.reset();
  if (!mapping_ && cold_path_ == ReadPath::kMap) cold_path_ = ReadPath::kRead;
}

Reader::~Reader() {
  if (direct_descriptor_ >= 0) close(direct_descriptor_);
}

ReadPath Reader::choose(const Task& task) const {
  if (forced_ || !mapping_) return cold_path_;
  // Two samples: asking about every page would cost a tenth of a warm load.
  const int64_t quarter = (task.end - task.begin) / 4;
  const bool cached =
      mapping_->is_cached(task.begin + quarter) && mapping_->is_cached(task.end - 1 - quarter);
  return cached ? ReadPath::kCached : cold_path_;
}

void Reader::read(int64_t offset, std::byte* target, int64_t size) const {
  if (const int error = read_at_least(file_.descriptor, offset, target, size, size))
    throw ReadError(std::generic_category().message(error));
}

const std::byte* Reader::read_direct(const Task& task, Scratch& scratch) const {
  const int64_t first = task.begin - task.begin % kDirectAlignment, needed = task.end - first;
  const int64_t whole_blocks = (needed + kDirectAlignment - 1) / kDirectAlignment;
  const int error = read_at_least(direct_descriptor_, first, scratch.data(), needed,
                                  whole_blocks * kDirectAlignment);
  return error ? nullptr : scratch.data() + (task.begin - first);
}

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

}  // namespace shardload

#include "mapping.hpp"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <mutex>
#include <new>
#include <stdexcept>

#include "pages.hpp"

namespace shardload {
namespace {

const int64_t kPageSize = sysconf(_SC_PAGESIZE);

struct GuardedRead {
  const std::byte *begin, *end;
  sigjmp_buf escape;
};

// initial-exec: the default model may allocate on first use, which a signal handler must not.
__attribute__((tls_model("initial-exec"))) thread_local GuardedRead* current_read = nullptr;

std::mutex handler_mutex;
int live_mappings = 0;
struct sigaction previous_handler;

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const auto* address = static_cast<const std::byte*>(info->si_addr);
  if (current_read && current_read->begin <= address && address < current_read->end)
    siglongjmp(current_read->escape, 1);
  if (previous_handler.sa_flags & SA_SIGINFO)
    return previous_handler.sa_sigaction(signal, info, context);
  sigaction(SIGBUS, &previous_handler, nullptr);
  raise(SIGBUS);
}

// The handler is in place only while a mapping lives: the process belongs to our caller.
void retain_handler() {
  const std::lock_guard lock(handler_mutex);
  if (live_mappings++ > 0) return;
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  // SA_NODEFER leaves the signal mask alone, so the jump need not save and restore it.
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  sigaction(SIGBUS, &action, &previous_handler);
}

void release_handler() {
  const std::lock_guard lock(handler_mutex);
  if (--live_mappings == 0) sigaction(SIGBUS, &previous_handler, nullptr);
}

// NORESERVE: few of its pages are ever written, and a file may be larger than the memory.
void* map_private(int64_t size, int flags, int descriptor) {
  flags |= MAP_PRIVATE | MAP_NORESERVE;
  return mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, descriptor, 0);
}

}  // namespace

Mapping::Mapping(const File& file, bool is_private) : size_(file.size), is_private_(is_private) {
  void* address = is_private ? map_private(size_, 0, file.descriptor)
                             : mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.descriptor, 0);
  if (address == MAP_FAILED) return;
  data_ = static_cast<std::byte*>(address);
  retain_handler();
  // Faults then read from the disk in huge pages, which later loads also map far more cheaply.
  prefer_huge_pages({data_, static_cast<size_t>(size_)});
  // For other people's files, mincore calls every page cached.
  struct stat status;
  mincore_is_truthful_ = fstat(file.descriptor, &status) == 0 && status.st_uid == geteuid();
}

Mapping::~Mapping() {
  if (!data_) return;
  munmap(data_, size_);
  if (!is_detached_) release_handler();
}

bool Mapping::guard(const std::function<void()>& reader) const {
  GuardedRead guarded{data_, data_ + size_, {}};
  if (sigsetjmp(guarded.escape, 0) != 0) {
    current_read = nullptr;
    return false;
  }
  current_read = &guarded;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  reader();
  std::atomic_signal_fence(std::memory_order_seq_cst);
  current_read = nullptr;
  return true;
}

bool Mapping::is_cached(int descriptor, int64_t offset) const {
  unsigned char byte = 0;
  if (mincore_is_truthful_)
    return mincore(data_ + offset - offset % kPageSize, 1, &byte) == 0 && (byte & 1);
  // This starts reading the page, so a range that was cold is taken for cached the next time.
  const iovec one_byte{&byte, 1};
  return preadv2(descriptor, &one_byte, 1, offset, RWF_NOWAIT) >= 0 || errno != EAGAIN;
}

void Mapping::release(int64_t begin, int64_t end) const {
  if (is_private_) return;  // What was written to it would be lost.
  // A fault maps the pages around it too, as far as the next huge page's border.
  constexpr int64_t kBorder = kHugePage;
  const int64_t last = std::min(size_, (end + kBorder - 1) / kBorder * kBorder);
  advise({data_ + begin / kBorder * kBorder, data_ + last}, MADV_DONTNEED);
}

bool Mapping::detach(const std::vector<std::pair<int64_t, int64_t>>& kept) {
  for (const auto& [begin, end] : kept)
    if (begin < 0 || end < begin || end > size_) throw std::invalid_argument("outside the map");
  auto* own = static_cast<std::byte*>(map_private(size_, MAP_ANONYMOUS, -1));
  if (own == MAP_FAILED) throw std::bad_alloc();
  const bool is_whole = guard([&] {
    for (const auto& [begin, end] : kept) std::copy(data_ + begin, data_ + end, own + begin);
  });
  if (mremap(own, size_, size_, MREMAP_MAYMOVE | MREMAP_FIXED, data_) == MAP_FAILED) {
    munmap(own, size_);
    throw std::bad_alloc();
  }
  if (!std::exchange(is_detached_, true)) release_handler();
  return is_whole;
}

}  // namespace shardload

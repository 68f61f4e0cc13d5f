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

}  // namespace

Mapping::Mapping(const File& file) : size_(file.size), descriptor_(file.descriptor) {
  void* address = mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.descriptor, 0);
  if (address == MAP_FAILED) return;
  data_ = static_cast<std::byte*>(address);
  retain_handler();
  // Faults then read from the disk in huge pages, which later loads also map far more cheaply.
  prefer_huge_pages({data_, static_cast<size_t>(size_)});
  // For other people's files, mincore calls every page cached.
  struct stat status;
  mincore_is_truthful_ = fstat(descriptor_, &status) == 0 && status.st_uid == geteuid();
}

Mapping::~Mapping() {
  if (!data_) return;
  munmap(data_, size_);
  release_handler();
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

bool Mapping::is_cached(int64_t offset) const {
  unsigned char byte = 0;
  if (mincore_is_truthful_)
    return mincore(data_ + offset - offset % kPageSize, 1, &byte) == 0 && (byte & 1);
  // This starts reading the page, so a range that was cold is taken for cached the next time.
  const iovec one_byte{&byte, 1};
  return preadv2(descriptor_, &one_byte, 1, offset, RWF_NOWAIT) >= 0 || errno != EAGAIN;
}

void Mapping::release(int64_t begin, int64_t end) const {
  // A fault maps the pages around it too, as far as the next huge page's border.
  constexpr int64_t kBorder = kHugePage;
  const int64_t last = std::min(size_, (end + kBorder - 1) / kBorder * kBorder);
  advise({data_ + begin / kBorder * kBorder, data_ + last}, MADV_DONTNEED);
}

}  // namespace shardload

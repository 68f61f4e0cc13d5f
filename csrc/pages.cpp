#include "pages.hpp"

#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace shardload {
namespace {

const uintptr_t kPageSize = sysconf(_SC_PAGESIZE);
constexpr int kPopulateWrite = 23;             // MADV_POPULATE_WRITE, which older headers lack.
constexpr int kCollapse = 25;                  // MADV_COLLAPSE, from Linux 6.1 on.
constexpr double kSlowBytesPerSecond = 0.8e9;  // Small pages that are at hand come twice as fast.
constexpr int kSlowRangesToSwitch = 4;

// The thread's own time, so that ranks that share a core do not look slow.
double thread_seconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

}  // namespace

void advise(Buffer range, int advice) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(range.data()), lead = address % kPageSize;
  madvise(reinterpret_cast<void*>(address - lead), range.size() + lead, advice);
}

void prefer_huge_pages(Buffer buffer) {
  if (buffer.size() >= kHugePage) advise(buffer, MADV_HUGEPAGE);
}

void touch(Buffer range) {
  // In steps, because each holds up the `mmap` calls of other threads.
  for (size_t at = 0; at < range.size(); at += kTaskBytes)
    advise(range.subspan(at, std::min<size_t>(kTaskBytes, range.size() - at)), kPopulateWrite);
}

void collapse(Buffer range) {
  const size_t lead = -reinterpret_cast<uintptr_t>(range.data()) % kHugePage;
  if (range.size() < lead + kHugePage) return;
  const Buffer inner = range.subspan(lead, (range.size() - lead) / kHugePage * kHugePage);
  std::vector<unsigned char> resident(inner.size() / kPageSize);
  if (mincore(inner.data(), inner.size(), resident.data()) != 0) return;
  const size_t count = std::ranges::count_if(resident, [](unsigned char page) { return page & 1; });
  // One call for all, since each interrupts every core.
  if (count && count < resident.size() / 2) advise(inner, kCollapse);
}

std::string sample(const std::byte* first, size_t count, size_t step, size_t width) {
  std::string runs(count * width, 0);
  if (runs.empty()) return runs;
  const uintptr_t address = reinterpret_cast<uintptr_t>(first), lead = address % kPageSize;
  const size_t span = lead + (count - 1) * step + width;
  std::vector<unsigned char> resident((span + kPageSize - 1) / kPageSize, 1);
  mincore(reinterpret_cast<void*>(address - lead), span, resident.data());
  for (size_t at = 0, run = 0; run < count; ++run, at += step) {
    if ((resident[(lead + at) / kPageSize] | resident[(lead + at + width - 1) / kPageSize]) & 1)
      std::memcpy(runs.data() + run * width, first + at, width);
  }
  return runs;
}

void FirstTouch::prepare(Buffer range) {
  int stage = stage_;
  if (stage == kSettled || range.size() < kHugePage) return;
  if (stage == kSmall) advise(range, MADV_NOHUGEPAGE);
  const double start = thread_seconds();
  touch(range);
  const bool slow = (thread_seconds() - start) * kSlowBytesPerSecond > range.size();
  if (stage == kSmall) advise(range, MADV_HUGEPAGE);
  if (!slow) {
    slow_in_a_row_ = 0;
  } else if (++slow_in_a_row_ >= kSlowRangesToSwitch) {
    slow_in_a_row_ = 0;
    stage_.compare_exchange_strong(stage, stage + 1);
  }
}

}  // namespace shardload

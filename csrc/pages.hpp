// Getting pages under the memory that a run fills. That first touch is most of a warm load.
#pragma once

#include <atomic>
#include <cstddef>
#include <string>

#include "table.hpp"

namespace shardload {

constexpr size_t kHugePage = 2 << 20;

// `madvise` for a range that need not start on a page. Advice that is turned down costs only speed.
void advise(Buffer range, int advice);

// First touch is several times cheaper on huge pages.
void prefer_huge_pages(Buffer buffer);

// Gets the pages under a range now. It changes no value.
void touch(Buffer range);

// An allocator's headers touch a page between any two small tensors, and the huge page around them
// can then no longer come from a fault. This gets those where most pages are still untouched.
void collapse(Buffer range);

// `count` runs of `width` bytes, `step` apart. A page that was never touched gives zeros and stays
// untouched, since a read would cost it its huge page.
std::string sample(const std::byte* first, size_t count, size_t step, size_t width);

// A virtual machine may hand its idle huge pages to its host, and they come back slowly, while the
// small free pages between them stay. So when huge pages turn slow, this takes small ones for as
// long as those are fast.
class FirstTouch {
 public:
  // Changes no value. Any thread may call it.
  void prepare(Buffer range);

 private:
  enum Stage { kHuge, kSmall, kSettled };
  std::atomic<int> stage_ = kHuge;
  std::atomic<int> slow_in_a_row_ = 0;
};

}  // namespace shardload

// Memory maps of files that may shrink, or fail to read, while they are in use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace shardload {

struct File {
  int descriptor;
  int64_t size;
};

class Mapping {
 public:
  explicit Mapping(const File& file);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  // False where the file system offers no maps.
  bool usable() const { return data_ != nullptr; }

  const std::byte* data() const { return data_; }

  // Calls `reader`. Returns false, where the process would otherwise die of SIGBUS, if it touches
  // a page of the map that cannot be read. It is then left by a long jump, so it must own nothing
  // that needs a destructor.
  bool guard(const std::function<void()>& reader) const;

  // Whether the page of this byte is in the page cache.
  bool is_cached(int64_t offset) const;

  // Takes a range out of the resident set. It stays in the page cache.
  void release(int64_t begin, int64_t end) const;

 private:
  std::byte* data_ = nullptr;
  int64_t size_;
  int descriptor_;
  bool mincore_is_truthful_ = false;
};

}  // namespace shardload

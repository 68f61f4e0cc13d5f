// Memory maps of files that may shrink, or fail to read, while they are in use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace shardload {

struct File {
  int descriptor;
  int64_t size;
};

class Mapping {
 public:
  // Others may write to a private map, and the file never sees that.
  explicit Mapping(const File& file, bool is_private = false);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  // False where the file system offers no maps.
  bool usable() const { return data_ != nullptr; }

  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }

  // Calls `reader`. Returns false, where the process would otherwise die of SIGBUS, if it touches
  // a page of the map that cannot be read. It is then left by a long jump, so it must own nothing
  // that needs a destructor.
  bool guard(const std::function<void()>& reader) const;

  // Whether the page of this byte is in the page cache.
  bool is_cached(int descriptor, int64_t offset) const;

  // Takes a range out of the resident set. It stays in the page cache.
  void release(int64_t begin, int64_t end) const;

  // Puts memory of its own in the file's place, at the same address. It has the bytes of the
  // `kept` ranges, given as (begin, end), and zeros elsewhere. False if they cannot be read.
  bool detach(const std::vector<std::pair<int64_t, int64_t>>& kept);

 private:
  std::byte* data_ = nullptr;
  int64_t size_;
  const bool is_private_;
  bool mincore_is_truthful_ = false, is_detached_ = false;
};

}  // namespace shardload

// What one thread does with a task: get its bytes, put them in their place, and look at them.
#pragma once

#include <vector>

#include "movers.hpp"
#include "pages.hpp"
#include "source.hpp"
#include "table.hpp"
#include "value_stats.hpp"

namespace shardload {

// Smaller runs are not worth a part of a read of their own, nor the padding that it may need.
constexpr int64_t kSmallestInPlace = 64 << 10;

class Worker {
 public:
  // Without `first_touch`, the buffers are a ring: touched before, and read by a device next.
  explicit Worker(FirstTouch* first_touch);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // Returns the path that it took in the end.
  ReadPath run(const Table& table, const Task& task, const Source& source, ReadPath path);

  ValueStats stats;
  int64_t bytes_in_place = 0;  // Read straight into a buffer.

 private:
  bool read(const Table& table, const Task& task, const Source& source, ReadPath path);
  void prepare(const Table& table, const Task& task);
  void move(const Table& table, const Piece& piece, const std::byte* source, Writes writes);
  void note_zeros(const Piece& piece, const std::byte* source);
  std::byte* scratch();

  FirstTouch* const first_touch_;
  const Writes writes_;
  std::byte* scratch_ = nullptr;
};

}  // namespace shardload

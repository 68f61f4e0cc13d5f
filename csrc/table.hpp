// The table of copies that the engine runs: its rows, their bounds, and their division into tasks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "cast.hpp"

namespace shardload {

struct File {
  int descriptor;
  int64_t size;
};

using Buffer = std::span<std::byte>;

// `rows` runs of `run` elements each, from a file to a buffer. Offsets and strides count bytes.
struct Copy {
  int64_t file, source_offset, source_stride;
  int64_t buffer, target_offset, target_stride;
  int64_t rows, run;
  Element from, to;

  int64_t source_run() const { return run * element_size(from); }
  int64_t target_run() const { return run * element_size(to); }
  int64_t source_span() const { return (rows - 1) * source_stride + source_run(); }
};

constexpr size_t kTableColumns = sizeof(Copy) / sizeof(int64_t);

// A part of table row `index` that is small enough for one task.
struct Piece : Copy {
  size_t index;
};

// What a thread takes at a time: neighbouring pieces of one file, within bytes [begin, end).
struct Task {
  int64_t file, begin, end;
  std::vector<Piece> pieces;
};

// A task's range bounds a thread's scratch and mapped pages, and the delay of a cancellation.
constexpr int64_t kTaskBytes = 4 << 20;

// Throws std::invalid_argument unless every copy stays inside its file and its buffer.
void check_bounds(std::span<const Copy> table, std::span<const File> files,
                  std::span<const Buffer> buffers);

// The table's work in file order, divided by bytes.
std::vector<Task> divide(std::span<const Copy> table);

}  // namespace shardload

// The table of copies that the engine runs: its rows, their bounds, and their division into tasks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "elements.hpp"
#include "formula.hpp"

namespace shardload {

using Buffer = std::span<std::byte>;

constexpr int64_t kNone = -1;

// `rows` runs of `run` elements each, from a source to a buffer. Offsets and strides count bytes.
struct Copy {
  int64_t source, source_offset, source_stride;
  int64_t buffer, target_offset, target_stride;  // With the buffer kNone, values are only read.
  int64_t rows, run;
  Element from, to;
  int64_t tag;      // The caller's name for it in the statistics. With kNone there are none.
  int64_t formula;  // Or kNone.

  int64_t source_run() const { return run * element_size(from); }
  int64_t source_span() const { return (rows - 1) * source_stride + source_run(); }
};

constexpr size_t kTableColumns = sizeof(Copy) / sizeof(int64_t);

// Copies, and what their rows refer to.
struct Table {
  std::vector<Copy> copies;
  std::vector<Buffer> buffers;
  std::vector<Formula> formulas;

  // The rows in the target, and the elements of each.
  int64_t rows(const Copy& copy) const {
    return copy.formula == kNone ? copy.rows : formulas[copy.formula].rows();
  }
  int64_t columns(const Copy& copy) const {
    return copy.formula == kNone ? copy.run : formulas[copy.formula].columns();
  }
  int64_t target_run(const Copy& copy) const { return columns(copy) * element_size(copy.to); }
};

// A part of a copy that is small enough for one task, from this row on. With a formula, its
// target is still that of the whole copy.
struct Piece : Copy {
  int64_t row;
};

// What a thread takes at a time: neighbouring pieces of one source, within bytes [begin, end).
struct Task {
  int64_t source, begin, end;
  std::vector<Piece> pieces;
};

// A task's range bounds a thread's scratch and mapped pages, and the delay of a cancellation.
constexpr int64_t kTaskBytes = 4 << 20;

// Reading across a gap this large costs about as much as another request.
constexpr int64_t kLargestGap = 512 << 10;

// Gives kNone for a number that names no source.
using SourceSize = std::function<int64_t(int64_t)>;

// Throws std::invalid_argument unless every copy stays inside its source and its buffer.
void check_bounds(const Table& table, const SourceSize& source_size);

// The table's work in file order, divided by bytes.
std::vector<Task> divide(const Table& table, int64_t task_bytes = kTaskBytes);

}  // namespace shardload

#include "table.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <tuple>

#include "movers.hpp"

namespace shardload {
namespace {

// 128 bits hold any product of two table entries.
bool fits(int64_t offset, int64_t stride, int64_t rows, __int128 run_bytes, int64_t size) {
  if (offset < 0 || stride < 0 || offset > size) return false;
  return rows == 0 || run_bytes == 0 || offset + __int128{rows - 1} * stride + run_bytes <= size;
}

// A task has whole rows of a formula's codes, and whole periods of those.
bool suits(const Copy& copy, const Formula& formula) {
  if (!is_known(copy.from) || copy.run < 0 || copy.run > kTaskBytes) return false;
  const int64_t period = formula.rows_in_a_period();
  return copy.source_run() <= kTaskBytes / period &&
         (period == 1 || copy.source_stride <= kTaskBytes / period) && copy.rows < kLargestSize &&
         formula.streams({nullptr, copy.source_stride, copy.rows, copy.source_run()}, copy.to);
}

const char* find_conversion_fault(const Copy& copy, const Table& table) {
  if (copy.formula == kNone) {
    const Writes writes = copy.buffer == kNone ? Writes::kNone : Writes::kCached;
    return find_mover(copy.from, copy.to, writes) ? nullptr : "asks for an unknown conversion";
  }
  if (static_cast<uint64_t>(copy.formula) >= table.formulas.size()) return "names no formula";
  const bool is_suited = copy.buffer != kNone && suits(copy, table.formulas[copy.formula]);
  return is_suited ? nullptr : "does not suit its formula";
}

const char* find_fault(const Copy& copy, const Table& table, int64_t source_size) {
  if (source_size == kNone) return "names no source";
  if (const char* fault = find_conversion_fault(copy, table)) return fault;
  if (copy.rows < 0 || copy.run < 0) return "has a negative extent";
  const __int128 read = __int128{copy.run} * element_size(copy.from);
  if (!fits(copy.source_offset, copy.source_stride, copy.rows, read, source_size))
    return "reads outside its source";
  if (copy.buffer == kNone)
    return copy.target_offset || copy.target_stride ? "has a target but no buffer" : nullptr;
  if (static_cast<uint64_t>(copy.buffer) >= table.buffers.size()) return "names no buffer";
  const __int128 written = __int128{table.columns(copy)} * element_size(copy.to);
  const int64_t room = table.buffers[copy.buffer].size();
  if (!fits(copy.target_offset, copy.target_stride, table.rows(copy), written, room))
    return "writes outside its buffer";
  if (table.rows(copy) > 1 && copy.target_stride < written) return "writes rows that overlap";
  return nullptr;
}

void cut(const Copy& copy, const Table& table, int64_t task_bytes, std::vector<Piece>& pieces) {
  if (copy.rows == 0 || copy.run == 0) return;
  const int64_t run_step = task_bytes / element_size(copy.from);
  const int64_t row_bytes = std::max(copy.source_stride, copy.source_run());
  const bool is_plain = copy.formula == kNone;
  const int64_t period = is_plain ? 1 : table.formulas[copy.formula].rows_in_a_period();
  const int64_t row_step = std::max<int64_t>(1, task_bytes / row_bytes / period) * period;
  for (int64_t row = 0; row < copy.rows; row += row_step) {
    for (int64_t first = 0; first < copy.run; first += run_step) {
      Piece piece{copy, row};
      piece.source_offset += row * copy.source_stride + first * element_size(copy.from);
      if (is_plain) piece.target_offset += row * copy.target_stride + first * element_size(copy.to);
      piece.rows = std::min(row_step, copy.rows - row);
      piece.run = std::min(run_step, copy.run - first);
      pieces.push_back(piece);
    }
  }
}

}  // namespace

void check_bounds(const Table& table, const SourceSize& source_size) {
  for (size_t index = 0; index < table.copies.size(); ++index) {
    const Copy& copy = table.copies[index];
    if (const char* fault = find_fault(copy, table, source_size(copy.source)))
      throw std::invalid_argument("copy " + std::to_string(index) + " " + fault);
  }
}

std::vector<Task> divide(const Table& table, int64_t task_bytes) {
  std::vector<Piece> pieces;
  for (const Copy& copy : table.copies) cut(copy, table, task_bytes, pieces);
  std::sort(pieces.begin(), pieces.end(), [](const Piece& a, const Piece& b) {
    return std::tie(a.source, a.source_offset) < std::tie(b.source, b.source_offset);
  });

  std::vector<Task> tasks;
  for (const Piece& piece : pieces) {
    const int64_t end = piece.source_offset + piece.source_span();
    if (tasks.empty() || tasks.back().source != piece.source ||
        end - tasks.back().begin > task_bytes ||
        piece.source_offset - tasks.back().end > kLargestGap)
      tasks.push_back({piece.source, piece.source_offset, end, {}});
    tasks.back().end = std::max(tasks.back().end, end);
    tasks.back().pieces.push_back(piece);
  }
  return tasks;
}

}  // namespace shardload

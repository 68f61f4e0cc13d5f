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

bool suits(const Copy& copy, const Formula& formula) {
  return formula.converts(copy.from, copy.run, copy.to) && copy.rows == formula.rows();
}

const char* find_conversion_fault(const Copy& copy, const Table& table) {
  if (copy.formula == kNone) {
    const Writes writes = copy.buffer == kNone ? Writes::kNone : Writes::kCached;
    return find_mover(copy.from, copy.to, writes) ? nullptr : "asks for an unknown conversion";
  }
  if (static_cast<uint64_t>(copy.formula) >= table.formulas.size()) return "names no formula";
  const bool is_suited = copy.buffer != kNone && suits(copy, table.formulas[copy.formula]) &&
                         copy.run <= kTaskBytes / element_size(copy.from);  // Its rows are not cut.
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
  if (!fits(copy.target_offset, copy.target_stride, copy.rows, written, room))
    return "writes outside its buffer";
  if (copy.rows > 1 && copy.target_stride < written) return "writes rows that overlap";
  return nullptr;
}

void cut(const Copy& copy, std::vector<Piece>& pieces) {
  if (copy.rows == 0 || copy.run == 0) return;
  const int64_t run_step = kTaskBytes / element_size(copy.from);
  const int64_t row_bytes = std::max(copy.source_stride, copy.source_run());
  const int64_t row_step = std::max<int64_t>(1, kTaskBytes / row_bytes);
  for (int64_t row = 0; row < copy.rows; row += row_step) {
    for (int64_t first = 0; first < copy.run; first += run_step) {
      Piece piece{copy, row};
      piece.source_offset += row * copy.source_stride + first * element_size(copy.from);
      piece.target_offset += row * copy.target_stride + first * element_size(copy.to);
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

Extremes run_now(Copy copy, const Formula& formula, Buffer source, Buffer target, bool transposed,
                 int64_t threads) {
  if (!suits(copy, formula)) throw std::invalid_argument("the rows do not suit their formula");
  const __int128 read = __int128{copy.run} * element_size(copy.from);
  const int64_t height = transposed ? formula.columns() : copy.rows;
  const int64_t written = (transposed ? copy.rows : formula.columns()) * element_size(copy.to);
  if (!fits(0, copy.source_stride, copy.rows, read, source.size()) ||
      !fits(0, copy.target_stride, height, written, target.size()) ||
      (height > 1 && copy.target_stride < written))
    throw std::invalid_argument("the rows of a formula lie outside their memory");
  return formula.apply_now({source.data(), copy.source_stride, copy.from, target.data(),
                            copy.target_stride, copy.to, 0, copy.rows, copy.run},
                           transposed, threads);
}

std::vector<Task> divide(const Table& table) {
  std::vector<Piece> pieces;
  for (const Copy& copy : table.copies) cut(copy, pieces);
  std::sort(pieces.begin(), pieces.end(), [](const Piece& a, const Piece& b) {
    return std::tie(a.source, a.source_offset) < std::tie(b.source, b.source_offset);
  });

  std::vector<Task> tasks;
  for (const Piece& piece : pieces) {
    const int64_t end = piece.source_offset + piece.source_span();
    if (tasks.empty() || tasks.back().source != piece.source ||
        end - tasks.back().begin > kTaskBytes ||
        piece.source_offset - tasks.back().end > kLargestGap)
      tasks.push_back({piece.source, piece.source_offset, end, {}});
    tasks.back().end = std::max(tasks.back().end, end);
    tasks.back().pieces.push_back(piece);
  }
  return tasks;
}

}  // namespace shardload

#include "table.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <tuple>

namespace shardload {
namespace {

// Reading across a gap this large costs about as much as another request.
constexpr int64_t kLargestGap = 512 << 10;

bool fits(const Copy& copy, int64_t offset, int64_t stride, Element element, int64_t size) {
  if (offset < 0 || stride < 0 || offset > size) return false;
  if (copy.rows == 0 || copy.run == 0) return true;
  // 128 bits hold any product of two table entries.
  const __int128 last_row = offset + __int128{copy.rows - 1} * stride;
  return last_row + __int128{copy.run} * element_size(element) <= size;
}

const char* find_fault(const Copy& copy, std::span<const File> files,
                       std::span<const Buffer> buffers) {
  if (static_cast<uint64_t>(copy.file) >= files.size()) return "names no file";
  if (static_cast<uint64_t>(copy.buffer) >= buffers.size()) return "names no buffer";
  if (!find_converter(copy.from, copy.to)) return "asks for an unknown conversion";
  if (copy.rows < 0 || copy.run < 0) return "has a negative extent";
  if (!fits(copy, copy.source_offset, copy.source_stride, copy.from, files[copy.file].size))
    return "reads outside its file";
  if (!fits(copy, copy.target_offset, copy.target_stride, copy.to, buffers[copy.buffer].size()))
    return "writes outside its buffer";
  if (copy.rows > 1 && copy.target_stride / element_size(copy.to) < copy.run)
    return "writes rows that overlap";
  return nullptr;
}

void cut(const Copy& copy, size_t index, std::vector<Piece>& pieces) {
  if (copy.rows == 0 || copy.run == 0) return;
  const int64_t run_step = kTaskBytes / element_size(copy.from);
  const int64_t row_bytes = std::max(copy.source_stride, copy.source_run());
  const int64_t row_step = std::max<int64_t>(1, kTaskBytes / row_bytes);
  for (int64_t row = 0; row < copy.rows; row += row_step) {
    for (int64_t first = 0; first < copy.run; first += run_step) {
      Piece piece{copy, index};
      piece.source_offset += row * copy.source_stride + first * element_size(copy.from);
      piece.target_offset += row * copy.target_stride + first * element_size(copy.to);
      piece.rows = std::min(row_step, copy.rows - row);
      piece.run = std::min(run_step, copy.run - first);
      pieces.push_back(piece);
    }
  }
}

}  // namespace

void check_bounds(std::span<const Copy> table, std::span<const File> files,
                  std::span<const Buffer> buffers) {
  for (size_t index = 0; index < table.size(); ++index) {
    if (const char* fault = find_fault(table[index], files, buffers))
      throw std::invalid_argument("copy " + std::to_string(index) + " " + fault);
  }
}

std::vector<Task> divide(std::span<const Copy> table) {
  std::vector<Piece> pieces;
  for (size_t index = 0; index < table.size(); ++index) cut(table[index], index, pieces);
  std::sort(pieces.begin(), pieces.end(), [](const Piece& a, const Piece& b) {
    return std::tie(a.file, a.source_offset) < std::tie(b.file, b.source_offset);
  });

  std::vector<Task> tasks;
  for (const Piece& piece : pieces) {
    const int64_t end = piece.source_offset + piece.source_span();
    if (tasks.empty() || tasks.back().file != piece.file || end - tasks.back().begin > kTaskBytes ||
        piece.source_offset - tasks.back().end > kLargestGap)
      tasks.push_back({piece.file, piece.source_offset, end, {}});
    tasks.back().end = std::max(tasks.back().end, end);
    tasks.back().pieces.push_back(piece);
  }
  return tasks;
}

}  // namespace shardload

#include "worker.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace shardload {
namespace {

constexpr size_t kScratchBytes = kTaskBytes + 2 * kDirectAlignment + kHugePage;
constexpr int64_t kEdgeBytes = 32;
constexpr int64_t kStretchBytes = 128 << 10;  // It is still in the core's cache after its move.
constexpr int64_t kPrefetchBytes = 4096;
constexpr int64_t kFaultBytes = 64 << 10;  // What a fault maps where the cache has small pages.

std::byte* target_of(const Table& table, const Piece& piece) {
  return piece.buffer == kNone ? nullptr : table.buffers[piece.buffer].data() + piece.target_offset;
}

// Bytes [begin, end) of a source.
struct Range {
  int64_t begin = 0, end = 0;
  bool empty() const { return begin == end; }
};

// For each piece, the part that a read with this alignment can bring straight to its target.
std::vector<Range> in_place(const Table& table, const Task& task, int64_t alignment) {
  std::vector<Range> ranges;
  int64_t reached = task.begin;
  for (const Piece& piece : task.pieces) {
    const int64_t begin = piece.source_offset, end = begin + piece.source_span();
    if (begin < reached) return std::vector<Range>(task.pieces.size());  // Two want these bytes.
    reached = end;
    const auto address = reinterpret_cast<uintptr_t>(target_of(table, piece));
    const bool can = address && piece.rows == 1 && piece.from == piece.to &&
                     piece.formula == kNone && end - begin >= kSmallestInPlace &&
                     (address - begin) % alignment == 0;
    const int64_t first = (begin + alignment - 1) / alignment * alignment;
    ranges.push_back(can ? Range{first, end - end % alignment} : Range{});
  }
  return ranges;
}

void fault_in(const std::byte* data, int64_t begin, int64_t end) {
  for (int64_t at = begin; at < end; at += kFaultBytes - at % kFaultBytes)
    *reinterpret_cast<const volatile char*>(data + at);
}

// Whether its bytes are only to reach the page cache.
bool is_prefetch(const Task& task) {
  return std::ranges::all_of(
      task.pieces, [](const Piece& piece) { return piece.buffer == kNone && piece.tag == kNone; });
}

// Many threads wait for the disk at once, so none keeps pages mapped while it does.
void prefetch(const std::byte* data, const Task& task, const Source& source) {
  constexpr int64_t kStep = kHugePage;
  for (int64_t at = task.begin, end; at < task.end; at = end) {
    end = std::min(task.end, at + kStep - at % kStep);
    fault_in(data, at, end);
    source.release(at, end);
  }
}

// Returns the bits of the largest magnitude.
uint64_t move_rows(const Piece& piece, const std::byte* source, std::byte* target, Writes writes,
                   LongestZeros& zeros) {
  const Mover mover = find_mover(piece.from, piece.to, writes);
  // The CPU does not foresee the jump to the next row, nor the step into the next page.
  const int64_t run = piece.source_run();
  const int64_t ahead =
      piece.rows == 1 ? kPrefetchBytes : (kPrefetchBytes + run - 1) / run * piece.source_stride;
  uint64_t largest = 0;
  const int64_t from = element_size(piece.from), to = element_size(piece.to);
  const int64_t stretch = piece.tag == kNone ? piece.run : kStretchBytes / from;
  for (int64_t row = 0; row < piece.rows; ++row) {
    for (int64_t done = 0; done < piece.run; done += stretch) {
      const int64_t at = row * piece.source_stride + done * from;
      const int64_t count = std::min(stretch, piece.run - done);
      std::byte* place = target ? target + row * piece.target_stride + done * to : nullptr;
      largest = std::max(largest, mover(source + at, place, count, ahead));
      if (piece.tag != kNone) zeros.add(source + at, piece.source_offset + at, count * from);
    }
  }
  return largest;
}

}  // namespace

Worker::Worker(FirstTouch* first_touch)
    : first_touch_(first_touch), writes_(first_touch ? Writes::kCached : Writes::kStreaming) {}

Worker::~Worker() {
  if (scratch_) munmap(scratch_, kScratchBytes);
}

ReadPath Worker::run(const Table& table, const Task& task, const Source& source, ReadPath path) {
  if (is_viewed(path)) {
    source.view(task, [&](const std::byte* data) {
      if (path == ReadPath::kMap && is_prefetch(task)) return prefetch(data, task, source);
      // The wait for the disk comes first: a page is best filled right after it was zeroed.
      // A formula prefetches far ahead, which the CPU ignores for pages that are not mapped yet.
      if (path == ReadPath::kMap || task.pieces[0].formula != kNone)
        fault_in(data, task.begin, task.end);
      prepare(table, task);
      for (const Piece& piece : task.pieces)
        move(table, piece, data + piece.source_offset, writes_);
    });
  } else {
    prepare(table, task);
    if (!read(table, task, source, path)) read(table, task, source, path = ReadPath::kRead);
  }
  flush_writes();
  return path;
}

// One request for the task's whole span: a read for each row of a few KiB is far slower.
bool Worker::read(const Table& table, const Task& task, const Source& source, ReadPath path) {
  const int64_t alignment = path == ReadPath::kDirect ? kDirectAlignment : 1;
  const int64_t first = task.begin - task.begin % alignment;
  std::vector<Range> placed = in_place(table, task, alignment);
  // A filler takes one buffer for each request.
  if (path == ReadPath::kFill && placed.size() > 1) placed.assign(placed.size(), {});

  const auto in_scratch = [&](int64_t offset) { return scratch() + (offset - first); };
  const auto in_target = [&](const Piece& piece, int64_t offset) {
    return target_of(table, piece) + (offset - piece.source_offset);
  };
  std::vector<iovec> parts;
  int64_t reached = first;
  const auto extend = [&](std::byte* memory, int64_t end) {
    if (end > reached) parts.push_back({memory, static_cast<size_t>(end - reached)});
    reached = end;
  };
  for (size_t index = 0; index < placed.size(); ++index) {
    if (placed[index].empty()) continue;
    extend(in_scratch(reached), placed[index].begin);
    extend(in_target(task.pieces[index], reached), placed[index].end);
  }
  extend(in_scratch(reached), (task.end + alignment - 1) / alignment * alignment);
  if (!source.read(path, first, parts, task.end - first)) return false;

  for (size_t index = 0; index < placed.size(); ++index) {
    const Piece& piece = task.pieces[index];
    const int64_t start = piece.source_offset;
    if (placed[index].empty()) {
      move(table, piece, in_scratch(start), writes_);
      continue;
    }
    const auto [begin, end] = placed[index];
    std::copy(in_scratch(start), in_scratch(begin), in_target(piece, start));
    std::copy(in_scratch(end), in_scratch(start + piece.source_run()), in_target(piece, end));
    move(table, piece, in_target(piece, start), Writes::kNone);
    bytes_in_place += end - begin;
  }
  return true;
}

void Worker::prepare(const Table& table, const Task& task) {
  for (const Piece& piece : task.pieces) {
    const int64_t run = table.target_run(piece);
    const auto [first, rows] =
        piece.formula == kNone ? std::pair(int64_t{0}, piece.rows)
                               : table.formulas[piece.formula].rows_begun_by(piece.row, piece.rows);
    if (first_touch_ && piece.buffer != kNone && (rows == 1 || piece.target_stride == run))
      first_touch_->prepare(
          {target_of(table, piece) + first * piece.target_stride, static_cast<size_t>(rows * run)});
  }
}

void Worker::move(const Table& table, const Piece& piece, const std::byte* source, Writes writes) {
  std::byte* target = writes == Writes::kNone ? nullptr : target_of(table, piece);
  Extremes stored, result;
  LongestZeros zeros;
  bool ordinary;
  if (piece.formula == kNone) {
    if (!target) writes = Writes::kNone;
    ordinary = is_ordinary(piece.from, move_rows(piece, source, target, writes, zeros));
  } else {
    table.formulas[piece.formula].apply(
        {source, piece.source_stride, piece.rows, piece.source_run(), piece.row},
        {target, piece.target_stride, piece.to}, result);
    ordinary = !result.is_notable();
    for (int64_t row = 0, at = 0; row < piece.rows; ++row, at += piece.source_stride)
      zeros.add(source + at, piece.source_offset + at, piece.source_run());
  }
  if (piece.tag == kNone) return;
  for (int64_t row = 0; !ordinary && row < piece.rows; ++row)
    stored.add(piece.from, source + row * piece.source_stride, piece.run);
  if (stored.is_notable()) stats.out_of_range.push_back({stored, piece.tag, false});
  if (result.is_notable()) stats.out_of_range.push_back({result, piece.tag, true});
  if (zeros.offset) stats.zeros.push_back({piece.tag, *zeros.offset});
  note_zeros(piece, source);
}

// A run of zeros that passes from one tensor to the next covers an edge of a piece.
void Worker::note_zeros(const Piece& piece, const std::byte* source) {
  const int64_t edge = std::min(kEdgeBytes, piece.source_run());
  for (const int64_t at : {int64_t{0}, piece.source_span() - edge}) {
    if (are_zeros(source + at, edge)) stats.zeros.push_back({piece.tag, piece.source_offset + at});
  }
}

std::byte* Worker::scratch() {
  if (!scratch_) {
    void* address =
        mmap(nullptr, kScratchBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) throw std::bad_alloc();
    scratch_ = static_cast<std::byte*>(address);
    // On huge pages a direct read is one request to the disk, not a list of a thousand pages.
    prefer_huge_pages({scratch(), kTaskBytes});
  }
  return scratch_ + -reinterpret_cast<uintptr_t>(scratch_) % kHugePage;
}

}  // namespace shardload

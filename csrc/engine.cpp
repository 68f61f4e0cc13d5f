#include "engine.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <deque>
#include <future>
#include <mutex>
#include <set>
#include <stdexcept>
#include <system_error>

#include "mapping.hpp"

namespace shardload {
namespace {

constexpr std::chrono::milliseconds kPollInterval{20};

struct ReadError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void read_fully(const File& file, int64_t offset, std::byte* target, int64_t size) {
  while (size > 0) {
    const ssize_t count = pread(file.descriptor, target, size, offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw ReadError(std::generic_category().message(errno));
    if (count == 0) throw ReadError("it shrank during the load");
    offset += count;
    target += count;
    size -= count;
  }
}

bool convert_rows(const Piece& piece, const std::byte* source, std::byte* target) {
  const Converter convert = find_converter(piece.from, piece.to);
  bool overflowed = false;
  for (int64_t row = 0; row < piece.rows; ++row) {
    overflowed |=
        convert(source + row * piece.source_stride, target + row * piece.target_stride, piece.run);
  }
  return overflowed;
}

// The state that the threads of one run share.
class Job {
 public:
  Job(std::span<const Copy> table, std::span<const File> files, std::span<const Buffer> buffers,
      ReadPath path)
      : tasks_(divide(table)), files_(files), buffers_(buffers) {
    if (path == ReadPath::kMap)
      for (const File& file : files) mappings_.emplace_back(file);
  }

  size_t task_count() const { return tasks_.size(); }
  int64_t bytes_done() const { return bytes_done_; }
  void stop() { stopped_ = true; }

  void work() {
    std::vector<std::byte> scratch;
    for (size_t next; !stopped_ && (next = next_task_++) < tasks_.size();) {
      const Task& task = tasks_[next];
      try {
        run_task(task, scratch);
      } catch (const ReadError& error) {
        const std::lock_guard lock(outcome_mutex_);
        if (!stopped_.exchange(true)) outcome_ = {task.file, error.what(), {}};
      }
    }
  }

  Outcome finish() {
    outcome_.overflowed.assign(overflowed_.begin(), overflowed_.end());
    return outcome_;
  }

 private:
  void run_task(const Task& task, std::vector<std::byte>& scratch) {
    const bool mapped = !mappings_.empty() && mappings_[task.file].usable();
    for (const Piece& piece : task.pieces) {
      std::byte* target = buffers_[piece.buffer].data() + piece.target_offset;
      if (mapped ? copy_mapped(piece, target) : copy_read(piece, target, scratch)) {
        const std::lock_guard lock(outcome_mutex_);
        overflowed_.insert(piece.index);
      }
      bytes_done_ += piece.rows * piece.source_run();
    }
    if (mapped) mappings_[task.file].release(task.begin, task.end);
  }

  bool copy_mapped(const Piece& piece, std::byte* target) const {
    bool overflowed = false;
    const bool readable = mappings_[piece.file].read([&](const std::byte* data) {
      overflowed = convert_rows(piece, data + piece.source_offset, target);
    });
    if (!readable) throw ReadError("it shrank during the load, or its disk failed");
    return overflowed;
  }

  // Strided pieces are read as whole spans: a read for each row of a few KiB is far slower.
  bool copy_read(const Piece& piece, std::byte* target, std::vector<std::byte>& scratch) const {
    const int64_t span = piece.source_span();
    if (piece.rows == 1 && piece.from == Element::kByte) {
      read_fully(files_[piece.file], piece.source_offset, target, span);
      return false;
    }
    if (std::ssize(scratch) < span) scratch.resize(span);
    read_fully(files_[piece.file], piece.source_offset, scratch.data(), span);
    return convert_rows(piece, scratch.data(), target);
  }

  const std::vector<Task> tasks_;
  const std::span<const File> files_;
  const std::span<const Buffer> buffers_;
  std::deque<Mapping> mappings_;
  std::atomic<size_t> next_task_ = 0;
  std::atomic<int64_t> bytes_done_ = 0;
  std::atomic<bool> stopped_ = false;
  std::mutex outcome_mutex_;
  Outcome outcome_;
  std::set<size_t> overflowed_;
};

void run_on_threads(Job& job, size_t threads, const Poll& poll) {
  std::vector<std::future<void>> workers;  // Their destructors join the threads.
  try {
    while (workers.size() < threads)
      workers.push_back(std::async(std::launch::async, [&job] { job.work(); }));
    for (std::future<void>& worker : workers) {
      while (worker.wait_for(kPollInterval) != std::future_status::ready) poll(job.bytes_done());
      worker.get();
    }
  } catch (...) {
    job.stop();
    throw;
  }
}

}  // namespace

Outcome run(std::span<const Copy> table, std::span<const File> files,
            std::span<const Buffer> buffers, int threads, ReadPath path, const Poll& poll) {
  if (threads < 1) throw std::invalid_argument("the engine needs at least one thread");
  check_bounds(table, files, buffers);
  Job job(table, files, buffers, path);
  if (job.task_count() <= 1) {
    job.work();
  } else {
    run_on_threads(job, std::min<size_t>(threads, job.task_count()), poll);
  }
  poll(job.bytes_done());
  return job.finish();
}

}  // namespace shardload

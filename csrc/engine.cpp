#include "engine.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <future>
#include <mutex>
#include <set>
#include <stdexcept>

#include "pages.hpp"

namespace shardload {
namespace {

constexpr std::chrono::milliseconds kPollInterval{20};
constexpr size_t kColdThreads = 8;  // Requests in flight that keep a fast disk busy.

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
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
      const Options& options)
      : tasks_(divide(table)), buffers_(buffers) {
    for (size_t file = 0; file < files.size(); ++file)
      readers_.emplace_back(files[file], options.cold_paths[file], options.forced);
    for (const Task& task : tasks_) outcome_.reads.push_back({readers_[task.file].choose(task)});
  }

  size_t useful_threads(size_t cores) const {
    const size_t cold = std::ranges::count_if(
        outcome_.reads, [](const Read& read) { return read.path != ReadPath::kCached; });
    return std::min(tasks_.size(), std::max(cores, std::min(cold, kColdThreads)));
  }
  size_t task_count() const { return tasks_.size(); }
  int64_t bytes_done() const { return bytes_done_; }
  void stop() { stopped_ = true; }

  void work(int thread) {
    Scratch scratch;
    for (size_t next; !stopped_ && (next = next_task_++) < tasks_.size();) {
      const Task& task = tasks_[next];
      Read& read = outcome_.reads[next];
      read.thread = thread;
      read.start = now();
      try {
        run_task(task, read.path, scratch);
      } catch (const ReadError& error) {
        const std::lock_guard lock(outcome_mutex_);
        if (stopped_.exchange(true)) return;
        outcome_.failed_file = task.file;
        outcome_.failure = error.what();
      }
      for (const Piece& piece : task.pieces) read.bytes += piece.rows * piece.source_run();
      read.end = now();
      bytes_done_ += read.bytes;
    }
  }

  Outcome finish() {
    outcome_.overflowed.assign(overflowed_.begin(), overflowed_.end());
    return std::move(outcome_);
  }

 private:
  void run_task(const Task& task, ReadPath& path, Scratch& scratch) {
    for (const Piece& piece : task.pieces) {
      if (piece.rows == 1 || piece.target_stride == piece.target_run())
        first_touch_.prepare(
            {target_of(piece), static_cast<size_t>(piece.rows * piece.target_run())});
    }
    const Reader& reader = readers_[task.file];
    if (path == ReadPath::kCached || path == ReadPath::kMap) return copy_mapped(task, reader);
    const std::byte* bytes =
        path == ReadPath::kDirect ? reader.read_direct(task, scratch) : nullptr;
    if (!bytes) {
      path = ReadPath::kRead;
      const Piece& first = task.pieces.front();
      if (task.pieces.size() == 1 && first.rows == 1 && first.from == Element::kByte)
        return reader.read(task.begin, target_of(first), task.end - task.begin);
      // The whole span: a read for each row of a few KiB is far slower.
      reader.read(task.begin, scratch.data(), task.end - task.begin);
      bytes = scratch.data();
    }
    for (const Piece& piece : task.pieces) {
      if (convert_rows(piece, bytes + (piece.source_offset - task.begin), target_of(piece)))
        note_overflow(piece);
    }
  }

  void copy_mapped(const Task& task, const Reader& reader) {
    for (const Piece& piece : task.pieces) {
      bool overflowed = false;
      const bool readable = reader.mapping().read([&](const std::byte* data) {
        overflowed = convert_rows(piece, data + piece.source_offset, target_of(piece));
      });
      if (!readable) throw ReadError("it shrank during the load, or its disk failed");
      if (overflowed) note_overflow(piece);
    }
    reader.mapping().release(task.begin, task.end);
  }

  std::byte* target_of(const Piece& piece) const {
    return buffers_[piece.buffer].data() + piece.target_offset;
  }

  void note_overflow(const Piece& piece) {
    const std::lock_guard lock(outcome_mutex_);
    overflowed_.insert(piece.index);
  }

  const std::vector<Task> tasks_;
  const std::span<const Buffer> buffers_;
  std::deque<Reader> readers_;
  FirstTouch first_touch_;
  std::atomic<size_t> next_task_ = 0;
  std::atomic<int64_t> bytes_done_ = 0;
  std::atomic<bool> stopped_ = false;
  std::mutex outcome_mutex_;
  Outcome outcome_;
  std::set<size_t> overflowed_;
};

void run_on_threads(Job& job, int threads, const Poll& poll) {
  std::vector<std::future<void>> workers;  // Their destructors join the threads.
  try {
    for (int thread = 0; thread < threads; ++thread)
      workers.push_back(std::async(std::launch::async, [&job, thread] { job.work(thread); }));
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
            std::span<const Buffer> buffers, const Options& options, const Poll& poll) {
  if (options.threads < 1) throw std::invalid_argument("the engine needs at least one thread");
  if (options.cold_paths.size() != files.size() ||
      std::ranges::count(options.cold_paths, ReadPath::kCached) > 0)
    throw std::invalid_argument("each file needs a path for its cold ranges");
  check_bounds(table, files, buffers);
  Job job(table, files, buffers, options);
  if (job.task_count() <= 1) {
    job.work(0);
  } else {
    run_on_threads(job, job.useful_threads(options.threads), poll);
  }
  poll(job.bytes_done());
  return job.finish();
}

}  // namespace shardload

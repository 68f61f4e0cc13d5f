// The threads and sources of one load. They take tables of copies, and know neither torch nor
// models.
#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "pages.hpp"
#include "source.hpp"
#include "table.hpp"
#include "value_stats.hpp"
#include "worker.hpp"

namespace shardload {

struct Options {
  size_t threads;         // For cached ranges. More are started to wait for a disk.
  std::vector<int> cpus;  // Where they run. Empty for wherever the caller may.
  bool fills_ring;        // See `Worker`.
  bool traced;            // Whether to keep a `Read` for each task.
};

// One task as it ran. Times are seconds of the monotonic clock.
struct Read {
  ReadPath path;
  int thread;
  double start, end;
};

// What has happened since it was last asked for.
struct Account : ValueStats {
  std::array<int64_t, kReadPaths> bytes_by_path = {};
  int64_t bytes_in_place = 0;
  std::vector<Read> reads;
};

// One thread at a time may call its methods.
class Job {
 public:
  explicit Job(Options options);
  ~Job() { stop(); }

  // Tables name a source by its `number`, which no other open source has.
  void open(int64_t number, std::unique_ptr<Source> source);
  // Only when no table is unfinished, or after `stop`.
  void close_sources();

  // Queues a table behind the earlier ones, with no barrier between them. Returns its ticket.
  int64_t submit(Table table);
  // Runs a table now, in tasks small enough for all threads to share. The caller takes part, so a
  // small table wakes no thread. Only when no table is unfinished.
  void run(Table table);
  // Gets the pages under memory that is soon to be filled, whenever a thread has no task.
  void prefault(Buffer range);
  // Whether all tables up to `ticket` are done. Throws what a task has thrown.
  bool wait(int64_t ticket, double seconds);
  // Drops what has not begun, and waits for the rest. No buffer is written afterwards.
  void stop();

  int64_t bytes_done();
  int64_t failed_source();
  Account take_account();

 private:
  struct Batch {
    Table table;
    std::vector<Task> tasks;
    size_t begun = 0, done = 0;
  };

  struct Turn {
    Batch* batch;
    const Task* task;
    const Source* source;
    ReadPath path;
  };

  int64_t queue(Table table, int64_t task_bytes, size_t own_tasks);
  bool can_resume() const { return !set_aside_.empty() && copying_ < options_.threads; }
  bool has_turn() const { return can_resume() || !waiting_.empty(); }
  std::optional<Turn> take_turn(std::unique_lock<std::mutex>& lock);
  void do_turn(const Turn& turn, Worker& worker, int thread, std::unique_lock<std::mutex>& lock);
  void work(int thread);
  void throw_failure();
  void add_threads(size_t most);

  const Options options_;
  FirstTouch first_touch_;
  Worker caller_{&first_touch_};

  std::mutex mutex_;  // For all below.
  std::condition_variable queued_, finished_;
  std::map<int64_t, std::unique_ptr<Source>> sources_;
  std::deque<Batch> batches_;  // From the oldest unfinished one on.
  std::deque<Batch*> waiting_;
  std::deque<Turn> set_aside_;
  std::deque<Buffer> unfaulted_;
  MappedRanges mapped_;
  int64_t finished_batches_ = 0, bytes_done_ = 0, failed_source_ = kNone;
  size_t unfinished_tasks_ = 0, copying_ = 0, prefaulting_ = 0;
  std::vector<std::thread> threads_;
  bool stopped_ = false;
  std::exception_ptr failure_;
  Account account_;
};

}  // namespace shardload

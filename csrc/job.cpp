#include "job.hpp"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace shardload {
namespace {

// Waking a thread takes about as long as copying this much.
constexpr size_t kSmallestPopulated = 16 << 10;
constexpr int64_t kSmallestShare = 512 << 10;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A refusal costs only speed.
void run_on(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);
}

template <typename Item>
void take_all(std::vector<Item>& from, std::vector<Item>& to) {
  to.insert(to.end(), from.begin(), from.end());
  from.clear();
}

}  // namespace

Job::Job(Options options) : options_(std::move(options)) {
  if (options_.threads < 1) throw std::invalid_argument("a job needs at least one thread");
}

void Job::open(int64_t number, std::unique_ptr<Source> source) {
  const std::lock_guard lock(mutex_);
  if (source->size() < 0 || !sources_.try_emplace(number, std::move(source)).second)
    throw std::invalid_argument("a source needs a size, and a number of its own");
}

void Job::close_sources() {
  const std::lock_guard lock(mutex_);
  if (unfinished_tasks_ && !threads_.empty()) throw std::logic_error("the sources are in use");
  sources_.clear();
  mapped_ = {};
}

int64_t Job::submit(Table table) { return queue(std::move(table), kTaskBytes, 0); }

void Job::run(Table table) {
  int64_t bytes = 0;
  for (const Copy& copy : table.copies)
    bytes += copy.rows * std::max(copy.source_stride, copy.source_run());
  // One call costs half as much as a fault for each page. Workers see to larger ranges.
  for (const Buffer& buffer : table.buffers)
    if (kSmallestPopulated <= buffer.size() && buffer.size() < kHugePage) touch(buffer);
  const int64_t share = (bytes - 1) / static_cast<int64_t>(options_.threads) + 1;
  const int64_t rounds = (share - 1) / kTaskBytes + 1;
  const int64_t task_bytes = std::clamp(share / rounds, kSmallestShare, kTaskBytes);
  const int64_t ticket = queue(std::move(table), task_bytes, 1);
  std::unique_lock lock(mutex_);
  while (const std::optional<Turn> turn = take_turn(lock)) do_turn(*turn, caller_, kNone, lock);
  // After a failure too, the caller may free its buffers as soon as this returns.
  finished_.wait(lock, [&] { return stopped_ || finished_batches_ >= ticket; });
  if (!stopped_) return;
  lock.unlock();
  stop();
  throw_failure();
}

void Job::prefault(Buffer range) {
  const std::lock_guard lock(mutex_);
  unfaulted_.push_back(range);
  add_threads(options_.threads - 1);
  queued_.notify_all();
}

// The caller will take `own_tasks` of them itself.
int64_t Job::queue(Table table, int64_t task_bytes, size_t own_tasks) {
  // No lock: only the caller changes the sources.
  check_bounds(table, [this](int64_t number) {
    const auto found = sources_.find(number);
    return found == sources_.end() ? kNone : found->second->size();
  });
  std::vector<Task> tasks = divide(table, task_bytes);
  const bool is_shared = tasks.size() > own_tasks;
  size_t threads = options_.threads - own_tasks;
  if (is_shared) {  // The last, because a prefetch has begun with the first.
    const Source& source = *sources_.at(tasks.back().source);
    if (waits(source.choose(tasks.back()))) threads = std::max(threads, source.in_flight());
  }
  const std::lock_guard lock(mutex_);
  throw_failure();
  if (stopped_) throw std::logic_error("the job has stopped");
  if (!tasks.empty()) {
    unfinished_tasks_ += tasks.size();
    waiting_.push_back(&batches_.emplace_back(Batch{std::move(table), std::move(tasks)}));
  }
  if (is_shared) {
    add_threads(threads);
    queued_.notify_all();
  }
  return finished_batches_ + batches_.size();
}

bool Job::wait(int64_t ticket, double seconds) {
  std::unique_lock lock(mutex_);
  finished_.wait_for(lock, std::chrono::duration<double>(seconds),
                     [&] { return stopped_ || finished_batches_ >= ticket; });
  throw_failure();
  if (stopped_ && finished_batches_ < ticket) throw std::logic_error("the job has stopped");
  return finished_batches_ >= ticket;
}

void Job::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;  // From now on no thread is added.
  }
  queued_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

int64_t Job::bytes_done() {
  const std::lock_guard lock(mutex_);
  return bytes_done_;
}

int64_t Job::failed_source() {
  const std::lock_guard lock(mutex_);
  return failed_source_;
}

Account Job::take_account() {
  const std::lock_guard lock(mutex_);
  return std::exchange(account_, {});
}

// Only once: an exception of Python's cannot be raised twice.
void Job::throw_failure() {
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Job::add_threads(size_t most) {
  try {
    while (!stopped_ && threads_.size() < std::min(most, unfinished_tasks_ + unfaulted_.size()))
      threads_.emplace_back(&Job::work, this, threads_.size());
  } catch (const std::system_error&) {
    if (threads_.empty()) throw;  // Under a limit on processes, fewer threads will do.
  }
}

// The next task, if any. Those that are in memory need no more threads than there are cores. The
// others set them aside and go on, so that the disk works while what was prefetched is being
// copied.
std::optional<Job::Turn> Job::take_turn(std::unique_lock<std::mutex>& lock) {
  while (!stopped_ && has_turn()) {
    if (can_resume()) {
      const Turn turn = set_aside_.front();
      set_aside_.pop_front(), ++copying_;
      return turn;
    }
    Batch* batch = waiting_.front();
    const Task* task = &batch->tasks[batch->begun++];
    if (batch->begun == batch->tasks.size()) waiting_.pop_front();
    const Source* source = sources_.at(task->source).get();
    lock.unlock();
    const Turn turn{batch, task, source, source->choose(*task)};
    lock.lock();
    if (waits(turn.path)) {
      if (!waiting_.empty()) add_threads(source->in_flight());
      return turn;
    }
    set_aside_.push_back(turn);
  }
  return std::nullopt;
}

void Job::work(int thread) {
  run_on(options_.cpus);
  Worker worker(options_.fills_ring ? nullptr : &first_touch_);
  std::unique_lock lock(mutex_);
  // One core is left to the caller.
  const auto can_prefault = [&] {
    return !unfaulted_.empty() && prefaulting_ + 1 < options_.threads;
  };
  while (queued_.wait(lock, [&] { return stopped_ || has_turn() || can_prefault(); }), !stopped_) {
    if (const std::optional<Turn> turn = take_turn(lock)) {
      do_turn(*turn, worker, thread, lock);
    } else if (can_prefault()) {
      const Buffer range = unfaulted_.front();
      unfaulted_.pop_front(), ++prefaulting_;
      lock.unlock();
      collapse(range);
      touch(range);
      lock.lock();
      --prefaulting_;
    }
  }
}

void Job::do_turn(const Turn& turn, Worker& worker, int thread,
                  std::unique_lock<std::mutex>& lock) {
  auto [batch, task, source, path] = turn;
  const MappedRanges stale = mapped_.take_if_full();
  lock.unlock();
  stale.release();
  const double start = now();
  bool has_failed = false;
  try {
    path = worker.run(batch->table, *task, *source, path);
  } catch (const std::exception&) {
    lock.lock();
    if (!std::exchange(stopped_, true))
      failure_ = std::current_exception(), failed_source_ = task->source;
    finished_.notify_all();
    lock.unlock();  // Dropping a filler's exception takes the GIL.
    has_failed = true;
  }
  int64_t bytes = 0;
  for (const Piece& piece : task->pieces) bytes += piece.rows * piece.source_run();

  lock.lock();
  if (has_failed) return;
  if (!waits(path)) --copying_;
  if (path == ReadPath::kCached || path == ReadPath::kMap) mapped_.add(*source, *task);
  bytes_done_ += bytes;
  account_.bytes_by_path[static_cast<size_t>(path)] += bytes;
  account_.bytes_in_place += std::exchange(worker.bytes_in_place, 0);
  take_all(worker.stats.out_of_range, account_.out_of_range);
  take_all(worker.stats.zeros, account_.zeros);
  if (options_.traced) account_.reads.push_back({path, thread, start, now()});
  ++batch->done, --unfinished_tasks_;
  while (!batches_.empty() && batches_.front().done == batches_.front().tasks.size()) {
    batches_.pop_front();
    ++finished_batches_;
    finished_.notify_all();
  }
}

}  // namespace shardload

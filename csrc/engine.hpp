// Runs a table of copies from files to memory, on threads. Knows neither torch nor models.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "reader.hpp"
#include "table.hpp"

namespace shardload {

struct Options {
  int threads;                       // For cached ranges. More are started to wait for a disk.
  std::vector<ReadPath> cold_paths;  // For each file.
  bool forced;                       // Whether cached ranges take those paths too.
};

// One task as it ran. Times are seconds of the monotonic clock.
struct Read {
  ReadPath path;
  int thread = 0;
  int64_t bytes = 0;
  double start = 0, end = 0;
};

struct Outcome {
  int64_t failed_file = -1;  // The first file that could not be read; the run stopped there.
  std::string failure;
  std::vector<size_t> overflowed;  // Table rows in which a finite value became infinite.
  std::vector<Read> reads;
};

// Called on the caller's thread, many times a second, with the source bytes copied so far. If it
// throws, the workers stop and are joined before the exception leaves `run`.
using Poll = std::function<void(int64_t)>;

Outcome run(std::span<const Copy> table, std::span<const File> files,
            std::span<const Buffer> buffers, const Options& options, const Poll& poll);

}  // namespace shardload

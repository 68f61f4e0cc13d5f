// Runs a table of copies from files to memory, on threads. Knows neither torch nor models.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "table.hpp"

namespace shardload {

enum class ReadPath {
  kMap,   // Copy from a memory map. A file that cannot be mapped is read instead.
  kRead,  // pread, straight to the target where a piece is one run and needs no conversion.
};

struct Outcome {
  int64_t failed_file = -1;  // The first file that could not be read; the run stopped there.
  std::string failure;
  std::vector<size_t> overflowed;  // Table rows in which a finite value became infinite.
};

// Called on the caller's thread, many times a second, with the source bytes copied so far. If it
// throws, the workers stop and are joined before the exception leaves `run`.
using Poll = std::function<void(int64_t)>;

Outcome run(std::span<const Copy> table, std::span<const File> files,
            std::span<const Buffer> buffers, int threads, ReadPath path, const Poll& poll);

}  // namespace shardload

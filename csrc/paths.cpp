// Calls about paths and files that Python's `os` lacks. src/shardload/_engine.pyi documents them.
#include <fcntl.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <sys/stat.h>

#include <cstdio>

namespace shardload {
namespace {

using Path = std::filesystem::path;

std::optional<int64_t> birth_ns(const Path& path) {
  struct statx status;
  if (statx(AT_FDCWD, path.c_str(), 0, STATX_BTIME, &status) || !(status.stx_mask & STATX_BTIME))
    return std::nullopt;
  return status.stx_btime.tv_sec * uint64_t{1'000'000'000} + status.stx_btime.tv_nsec;
}

bool exchange_paths(const Path& a, const Path& b) {
  return !renameat2(AT_FDCWD, a.c_str(), AT_FDCWD, b.c_str(), RENAME_EXCHANGE);
}

void start_writeback(int descriptor) { sync_file_range(descriptor, 0, 0, SYNC_FILE_RANGE_WRITE); }

}  // namespace

void bind_paths(nanobind::module_& module) {
  const nanobind::call_guard<nanobind::gil_scoped_release> without_gil;
  module.def("birth_ns", birth_ns, without_gil);
  module.def("exchange_paths", exchange_paths, without_gil);
  module.def("start_writeback", start_writeback, without_gil);
}

}  // namespace shardload

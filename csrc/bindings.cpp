// The engine as the Python module shardload._engine. src/shardload/_engine.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "engine.hpp"
#include "mapping.hpp"
#include "pages.hpp"

namespace nb = nanobind;
using namespace nb::literals;
using namespace shardload;

namespace {

using Table =
    nb::ndarray<const int64_t, nb::shape<-1, kTableColumns>, nb::c_contig, nb::device::cpu>;

Buffer to_buffer(uintptr_t address, size_t size) {
  return {reinterpret_cast<std::byte*>(address), size};
}

Outcome run_table(const Table& table, const std::vector<std::pair<int, int64_t>>& open_files,
                  const std::vector<std::pair<uintptr_t, size_t>>& memory, int threads,
                  const std::vector<ReadPath>& cold_paths, bool forced, const nb::callable& poll) {
  // A private copy, so that nobody can change the table after its bounds are checked.
  std::vector<Copy> copies(table.shape(0));
  if (!copies.empty()) std::memcpy(copies.data(), table.data(), table.nbytes());
  std::vector<File> files;
  for (const auto& [descriptor, size] : open_files) files.push_back({descriptor, size});
  std::vector<Buffer> buffers;
  for (const auto& [address, size] : memory) buffers.push_back(to_buffer(address, size));

  const Options options{threads, cold_paths, forced};

  const nb::gil_scoped_release without_gil;
  return run(copies, files, buffers, options, [&poll](int64_t bytes_done) {
    const nb::gil_scoped_acquire with_gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    poll(bytes_done);
  });
}

}  // namespace

NB_MODULE(_engine, module) {
  nb::enum_<Element>(module, "Element", nb::is_arithmetic())
      .value("BYTE", Element::kByte)
      .value("FLOAT16", Element::kFloat16)
      .value("BFLOAT16", Element::kBFloat16)
      .value("FLOAT32", Element::kFloat32)
      .value("FLOAT64", Element::kFloat64);
  nb::enum_<ReadPath>(module, "ReadPath")
      .value("CACHED", ReadPath::kCached)
      .value("MAP", ReadPath::kMap)
      .value("READ", ReadPath::kRead)
      .value("DIRECT", ReadPath::kDirect);
  nb::class_<Read>(module, "Read")
      .def_ro("path", &Read::path)
      .def_ro("thread", &Read::thread)
      .def_ro("bytes", &Read::bytes)
      .def_ro("start", &Read::start)
      .def_ro("end", &Read::end);
  nb::class_<Outcome>(module, "Outcome")
      .def_ro("failed_file", &Outcome::failed_file)
      .def_ro("failure", &Outcome::failure)
      .def_ro("overflowed", &Outcome::overflowed)
      .def_ro("reads", &Outcome::reads, nb::rv_policy::copy);

  module.attr("TABLE_COLUMNS") = kTableColumns;
  module.def("run", run_table, "table"_a, "files"_a, "buffers"_a, "threads"_a, "cold_paths"_a,
             "forced"_a, "poll"_a);
  module.def("is_cached", [](int descriptor, int64_t size, int64_t offset) {
    const Mapping mapping({descriptor, size});
    return mapping.usable() && 0 <= offset && offset < size && mapping.is_cached(offset);
  });
  module.def("prefer_huge_pages",
             [](uintptr_t address, size_t size) { prefer_huge_pages(to_buffer(address, size)); });
}

// The engine as the Python module shardload._engine. src/shardload/_engine.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <limits>

#include "job.hpp"
#include "mapping.hpp"
#include "packing.hpp"
#include "pages.hpp"

namespace nb = nanobind;
using namespace nb::literals;
using namespace shardload;

namespace shardload {
void bind_formulas(nb::module_& module);
void bind_headers(nb::module_& module);
void bind_paths(nb::module_& module);
}  // namespace shardload

namespace {

using Rows =
    nb::ndarray<const int64_t, nb::shape<-1, kTableColumns>, nb::c_contig, nb::device::cpu>;
using Memory = std::pair<uintptr_t, size_t>;
using Geometry = std::array<int64_t, 7>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

Buffer to_buffer(const Memory& memory) {
  return {reinterpret_cast<std::byte*>(memory.first), memory.second};
}

Blocks to_blocks(const Memory& memory) {
  return {reinterpret_cast<const uint64_t*>(memory.first), memory.second / sizeof(uint64_t)};
}

std::vector<uint64_t> checksums(const Memory& memory, uint64_t seed) {
  std::vector<uint64_t> sums;
  for (Buffer rest = to_buffer(memory); !rest.empty();) {
    const size_t length = std::min<size_t>(kBlockBytes, rest.size());
    sums.push_back(checksum(rest.first(length), seed++));
    rest = rest.subspan(length);
  }
  return sums;
}

// A private copy, so that nobody can change the table after its bounds are checked.
Table to_table(const Rows& rows, const std::vector<Memory>& buffers) {
  Table table{std::vector<Copy>(rows.shape(0)), {}, {}};
  if (rows.size()) std::memcpy(table.copies.data(), rows.data(), rows.nbytes());
  for (const Memory& memory : buffers) table.buffers.push_back(to_buffer(memory));
  return table;
}

auto as_rows(std::vector<Copy>& copies) {
  return nb::ndarray<nb::numpy, int64_t>(copies.data(), {copies.size(), kTableColumns});
}

// The caller keeps `fill` alive: a thread without the GIL could not drop it.
Filler to_filler(nb::handle fill) {
  return [fill](int64_t offset, Buffer target) {
    const nb::gil_scoped_acquire with_gil;
    const nb::object view = nb::steal(PyMemoryView_FromMemory(
        reinterpret_cast<char*>(target.data()), target.size(), PyBUF_WRITE));
    fill(offset, view);
  };
}

void bind_account(nb::module_& module) {
  nb::class_<Read>(module, "Read")
      .def_ro("path", &Read::path)
      .def_ro("thread", &Read::thread)
      .def_ro("start", &Read::start)
      .def_ro("end", &Read::end);
  nb::class_<OutOfRange>(module, "OutOfRange")
      .def_ro("tag", &OutOfRange::tag)
      .def_ro("in_result", &OutOfRange::in_result)
      .def_ro("largest", &OutOfRange::largest)
      .def_ro("has_nan", &OutOfRange::has_nan)
      .def_ro("has_infinity", &OutOfRange::has_infinity);
  nb::class_<Zeros>(module, "Zeros").def_ro("tag", &Zeros::tag).def_ro("offset", &Zeros::offset);
  nb::class_<Account>(module, "Account")
      .def_ro("bytes_by_path", &Account::bytes_by_path)
      .def_ro("bytes_in_place", &Account::bytes_in_place)
      .def_ro("reads", &Account::reads, nb::rv_policy::copy)
      .def_ro("out_of_range", &Account::out_of_range, nb::rv_policy::copy)
      .def_ro("zeros", &Account::zeros, nb::rv_policy::copy);
}

void bind_difference(nb::module_& module) {
  using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  const auto add = [](Difference& self, int64_t kind, const Bytes& before, const Bytes& after) {
    const Element element{kind};
    if (!is_known(element) || element == Element::kByte || before.size() != after.size())
      throw std::invalid_argument("only as many floats can be compared");
    self.add(element, reinterpret_cast<const std::byte*>(before.data()),
             reinterpret_cast<const std::byte*>(after.data()),
             before.size() / element_size(element));
  };
  nb::class_<Difference>(module, "Difference")
      .def(nb::init<>())
      .def("add", add, WithoutGil())
      .def_ro("changed", &Difference::changed)
      .def_ro("broken", &Difference::broken)
      .def_ro("largest", &Difference::largest)
      .def_ro("squares", &Difference::squares)
      .def_ro("squares_before", &Difference::squares_before);
}

void bind_mapping(nb::module_& module) {
  nb::class_<Mapping>(module, "PrivateMap", nb::is_weak_referenceable())
      .def("__init__", [](Mapping* self, int descriptor,
                          int64_t size) { new (self) Mapping({descriptor, size}, true); })
      .def_prop_ro("usable", &Mapping::usable)
      .def_prop_ro("bytes",
                   [](Mapping& self) {
                     const size_t size = self.usable() ? self.size() : 0;
                     return nb::ndarray<nb::numpy, uint8_t>(self.data(), {size});
                   })
      .def("detach", &Mapping::detach, WithoutGil());
}

void bind_job(nb::module_& module) {
  nb::exception<ReadError>(module, "ReadError");
  nb::class_<Job>(module, "Job")
      .def(
          "__init__",
          [](Job* self, size_t threads, std::vector<int> cpus, bool fills_ring, bool traced) {
            new (self) Job({threads, std::move(cpus), fills_ring, traced});
          },
          "threads"_a, "cpus"_a = std::vector<int>(), "fills_ring"_a = false, "traced"_a = false)
      .def(
          "open_file",
          [](Job& self, int64_t number, int descriptor, int64_t size, ReadPath cold, bool forced) {
            self.open(number, file_source({descriptor, size}, cold, forced));
          },
          WithoutGil())
      .def("open_map",
           [](Job& self, int64_t number, int descriptor, std::shared_ptr<Mapping> mapping) {
             self.open(number, mapped_source(descriptor, std::move(mapping)));
           })
      .def("open_memory",
           [](Job& self, int64_t number, Memory memory) {
             self.open(number, memory_source(to_buffer(memory)));
           })
      .def(
          "open_filler",
          [](Job& self, int64_t number, int64_t size, nb::handle fill, size_t in_flight) {
            self.open(number, filled_source(size, to_filler(fill), in_flight));
          },
          "number"_a, "size"_a, "fill"_a, "in_flight"_a = kReadsInFlight)
      .def("open_buffered",
           [](Job& self, int64_t number, int64_t size, Memory blocks, nb::handle fill) {
             self.open(number, buffered_source(size, to_blocks(blocks), to_filler(fill)));
           })
      .def("open_cached",
           [](Job& self, int64_t number, int64_t size, Memory blocks, nb::handle fill,
              int descriptor, uint64_t seed) {
             self.open(number,
                       cached_source({descriptor, size}, to_blocks(blocks), seed, to_filler(fill)));
           })
      .def("close_sources", &Job::close_sources, WithoutGil())
      .def("submit",
           [](Job& self, const Rows& rows, const std::vector<Memory>& buffers,
              const std::vector<Formula>& formulas) {
             Table table = to_table(rows, buffers);
             table.formulas = formulas;
             return self.submit(std::move(table));
           })
      .def(
          "copy",
          [](Job& self, int64_t source, int64_t offset, uintptr_t address, int64_t tag,
             const Geometry& geometry) {
            const auto [size, source_stride, target_stride, rows, run, from, to] = geometry;
            const Copy copy{source, offset, source_stride, 0,           0,   target_stride,
                            rows,   run,    Element{from}, Element{to}, tag, kNone};
            self.run({{copy}, {to_buffer({address, size})}, {}});
          },
          WithoutGil())
      .def("prefault",
           [](Job& self, const std::vector<Memory>& ranges) {
             for (const Memory& range : ranges) self.prefault(to_buffer(range));
           })
      .def("wait", &Job::wait, WithoutGil())
      .def("stop", &Job::stop, WithoutGil())
      .def_prop_ro("bytes_done", &Job::bytes_done)
      .def_prop_ro("failed_source", &Job::failed_source)
      .def("take_account", &Job::take_account);
}

void bind_packing(nb::module_& module) {
  nb::class_<PackedSlot>(module, "PackedSlot")
      .def_prop_ro("fills", [](PackedSlot& self) { return as_rows(self.fills); })
      .def_prop_ro("scatters", [](PackedSlot& self) { return as_rows(self.scatters); })
      .def_prop_ro("sends",
                   [](const PackedSlot& self) {
                     std::vector<std::tuple<int64_t, int64_t, int64_t, int64_t>> sends;
                     for (const Send& send : self.sends)
                       sends.emplace_back(send.slot_offset, send.buffer, send.target_offset,
                                          send.bytes);
                     return sends;
                   })
      .def_prop_ro("descriptors",
                   [](const PackedSlot& self) {
                     const auto& rows = self.descriptors.rows;
                     return nb::bytes(rows.data(), rows.size() * sizeof(Descriptor));
                   })
      .def_prop_ro("tiles", [](const PackedSlot& self) { return self.descriptors.tiles; })
      .def_prop_ro("has_casts", [](const PackedSlot& self) { return self.descriptors.has_casts; })
      .def_ro("end", &PackedSlot::end);
  module.attr("ALIGNED_BYTES") = kAlignedBytes;
  module.attr("ALIGNED_FLOATS") = kAlignedFloats;
  module.attr("TILE_GROUPS") = kTileGroups;
  module.attr("DESCRIPTOR_BYTES") = sizeof(Descriptor);
  module.def("pack", [](const Rows& rows, const std::vector<Memory>& buffers, int64_t slot,
                        int64_t direct, bool for_direct_reads) {
    const Table table = to_table(rows, buffers);
    // The job checks the sources when it fills the slots.
    check_bounds(table, [](int64_t) { return std::numeric_limits<int64_t>::max(); });
    return pack(table, {slot, direct, for_direct_reads});
  });
}

}  // namespace

NB_MODULE(_engine, module) {
  nb::set_leak_warnings(false);  // The traceback of an uncaught error outlives the module.
  nb::enum_<Element>(module, "Element", nb::is_arithmetic())
      .value("BYTE", Element::kByte)
      .value("F16", Element::kFloat16)
      .value("BF16", Element::kBFloat16)
      .value("F32", Element::kFloat32)
      .value("F64", Element::kFloat64)
      .value("F8_E4M3", Element::kE4M3)
      .value("F8_E5M2", Element::kE5M2);
  nb::enum_<ReadPath>(module, "ReadPath")
      .value("CACHED", ReadPath::kCached)
      .value("MAP", ReadPath::kMap)
      .value("READ", ReadPath::kRead)
      .value("DIRECT", ReadPath::kDirect)
      .value("MEMORY", ReadPath::kMemory)
      .value("FILL", ReadPath::kFill);
  module.attr("TABLE_COLUMNS") = kTableColumns;
  module.attr("NONE") = kNone;
  module.attr("TASK_BYTES") = kTaskBytes;
  module.attr("LARGEST_GAP") = kLargestGap;
  module.attr("LARGEST_ORDINARY") = kLargestOrdinary;
  bind_formulas(module);
  bind_account(module);
  bind_difference(module);
  bind_mapping(module);
  bind_job(module);
  bind_packing(module);
  bind_paths(module);
  bind_headers(module);
  module.attr("BLOCK_BYTES") = kBlockBytes;
  module.def("checksums", checksums, WithoutGil());
  module.def("has_slow_faults", has_slow_faults, WithoutGil());
  module.def(
      "is_cached",
      [](int descriptor, int64_t size, int64_t offset) {
        const Mapping mapping({descriptor, size});
        return mapping.usable() && 0 <= offset && offset < size &&
               mapping.is_cached(descriptor, offset);
      },
      WithoutGil());
  module.def(
      "touch", [](uintptr_t address, size_t size) { touch(to_buffer({address, size})); },
      WithoutGil());
  module.def("sample", [](uintptr_t address, size_t count, size_t step, size_t width) {
    const std::string runs =
        sample(reinterpret_cast<const std::byte*>(address), count, step, width);
    return nb::bytes(runs.data(), runs.size());
  });
  module.def("prefer_huge_pages",
             [](uintptr_t address, size_t size) { prefer_huge_pages(to_buffer({address, size})); });
}

// Decoders, matrices and formulas for Python. src/shardload/_engine.pyi documents them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "formula.hpp"

namespace nb = nanobind;

namespace shardload {
namespace {

using Memory = std::pair<uintptr_t, size_t>;
using Rows = std::tuple<uintptr_t, int64_t, int64_t, int64_t>;  // Address, stride, count, run.
using Pair = std::pair<int64_t, int64_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Python holds these by a pointer of the engine's, so that threads without the GIL can drop them.
template <typename Value>
struct Shared {
  std::shared_ptr<const Value> value;
};

template <typename Item>
std::span<const Item> items_of(const Memory& memory) {
  return {reinterpret_cast<const Item*>(memory.first), memory.second / sizeof(Item)};
}

Stored to_stored(const Rows& rows) {
  const auto [address, stride, count, run] = rows;
  require(0 <= std::min({stride, count, run}) && count < kLargestSize, "some rows are malformed");
  return {reinterpret_cast<const std::byte*>(address), stride, count, run};
}

Target to_target(const Rows& rows, int64_t kind, int64_t height, int64_t width) {
  const auto [address, stride, count, run] = rows;
  const Element element{kind};
  require(is_known(element) && element != Element::kByte && count == height &&
              run == width * element_size(element) && (count == 1 || stride >= run),
          "some rows do not fit their matrix");
  return {reinterpret_cast<std::byte*>(address), stride, element};
}

void make_decoder(Shared<Decoder>* self, int source, int64_t element,
                  std::optional<Shared<Coding>> coding, bool downwards, Pair floats, Pair block,
                  int64_t flat_width, std::array<std::optional<Shared<Decoder>>, 3> grids,
                  float times, float plus, bool divides, int64_t groups, bool of_rows) {
  using enum Decoder::Order;
  const auto shared = [](const auto& optional) { return optional ? optional->value : nullptr; };
  const Decoder decoder{source,         Element{element},
                        shared(coding), downwards,
                        floats.first,   floats.second,
                        block.first,    block.second,
                        flat_width,     {shared(grids[0]), shared(grids[1]), shared(grids[2])},
                        times,          plus,
                        divides,        groups ? (of_rows ? kOfRows : kOfColumns) : kNone,
                        groups};
  decoder.check();
  new (self) Shared<Decoder>{std::make_shared<Decoder>(decoder)};
}

void make_matrix(Matrix* self, const Shared<Decoder>& decoder, std::array<int64_t, 4> area,
                 bool transposed, const std::vector<std::optional<Rows>>& given, Memory order) {
  require(given.size() <= kMostSources, "a matrix has too many sources");
  Sources sources;
  for (size_t index = 0; index < given.size(); ++index) {
    if (given[index]) sources[index] = to_stored(*given[index]);
  }
  new (self) Matrix(decoder.value, {area[0], area[1], area[2], area[3]}, transposed, sources,
                    items_of<int32_t>(order));
}

void multiply_with(const Matrix& self, Rows inputs, int64_t kind, Rows outputs, bool turned,
                   int64_t threads) {
  const int64_t tokens = to_stored(inputs).rows, rows = self.rows(), columns = self.columns();
  const auto float32 = static_cast<int64_t>(Element::kFloat32);
  self.multiply(to_target(inputs, kind, tokens, turned ? rows : columns),
                to_target(outputs, float32, tokens, turned ? columns : rows), tokens, turned,
                {threads, true});
}

}  // namespace

void bind_formulas(nb::module_& module) {
  nb::class_<Codebook>(module, "Codebook")
      .def(nb::init<int64_t, std::vector<BitField>, int, std::vector<float>, std::vector<int>>());
  nb::class_<Shared<Coding>>(module, "Coding")
      .def("__init__",
           [](Shared<Coding>* self, std::vector<Codebook> books) {
             new (self) Shared<Coding>{std::make_shared<Coding>(std::move(books))};
           })
      .def("__init__", [](Shared<Coding>* self, int64_t bytes, std::vector<Coding::Field> fields,
                          int flip, int offset, std::vector<float> table) {
        new (self) Shared<Coding>{std::make_shared<Coding>(bytes, fields, flip, offset, table)};
      });
  nb::class_<Shared<Decoder>>(module, "Decoder")
      .def("__init__", make_decoder, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def_prop_ro("keeps_rows", [](const Shared<Decoder>& self) {
        return self.value->keeps_rows_of(self.value->source);
      });
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", make_matrix)
      .def("multiply", multiply_with, WithoutGil());
  nb::class_<Formula>(module, "Formula")
      .def(nb::init<Matrix>())
      .def("add_product",
           [](Formula& self, Memory up, Memory down, float alpha) {
             self.add_product(items_of<float>(up), items_of<float>(down), alpha);
           })
      .def("set_lengths",
           [](Formula& self, Memory lengths, int64_t first, int64_t count, size_t measured,
              size_t scaled) {
             self.set_lengths(items_of<float>(lengths), first, count, measured, scaled);
           })
      .def(
          "run",
          [](const Formula& self, Rows target, int64_t kind, int64_t threads, bool of_torch) {
            const Extremes found = self.apply_now(
                to_target(target, kind, self.rows(), self.columns()), {threads, of_torch});
            return std::tuple(found.largest, found.has_nan, found.has_infinity);
          },
          WithoutGil());
  module.def("instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const Loops* loops : usable_loops()) names.push_back(loops->name);
    return names;
  });
  module.def("use_instruction_set", use_loops);
}

}  // namespace shardload

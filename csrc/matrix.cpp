#include "matrix.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#include "movers.hpp"

namespace shardload {
namespace {

// With fewer, its start costs more than it saves.
constexpr int64_t kValuesForAThread = 1 << 18, kValuesForTorchsThreads = 1 << 16;
// A tile stays in the first-level cache, and the grids of a band in the second.
constexpr int64_t kTileColumns = 1024, kBandRows = 16, kBandColumns = 16384;
constexpr int64_t kTallBandRows = 256, kTallTileRows = 128, kFewestOutputs = 128;
constexpr int64_t kRowsForAThread = 64;

int64_t parts_of(int64_t count, int64_t step) { return (count + step - 1) / step; }

template <typename From>
SHARDLOAD_VECTORISED void widen(const std::byte* __restrict floats, float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) values[i] = From::widen(load<typename From::Bits>(floats, i));
}

}  // namespace

void Threads::share(int64_t parts, int64_t values, const std::function<void(int64_t)>& work) const {
  std::atomic<int64_t> next = 0;
  std::exception_ptr failure;
  std::once_flag failed;
  auto take_parts = [&] {
    try {
      for (int64_t part; (part = next++) < parts;) work(part);
    } catch (const std::exception&) {
      std::call_once(failed, [&] { failure = std::current_exception(); });
    }
  };
  // Torch has loaded it for all to see. Linking to another copy would start other threads.
  using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (of_torch && parallel && std::min(count, parts) > 1 && values >= kValuesForTorchsThreads) {
    parallel([](void* take) { (*static_cast<decltype(take_parts)*>(take))(); }, &take_parts, count,
             0);
  } else {
    std::vector<std::jthread> helpers;
    try {
      while (std::ssize(helpers) + 1 < std::min({count, parts, values / kValuesForAThread}))
        helpers.emplace_back(take_parts);
    } catch (const std::system_error&) {  // The process may not have more threads.
    }
    take_parts();
  }
  if (failure) std::rethrow_exception(failure);
}

void narrow(const Tile& tile, const Target& target, bool turned, Extremes* out_of_range) {
  const Loops& loops = *usable_loops().front();
  const bool has_lines =
      (reinterpret_cast<uintptr_t>(target.data) | target.stride) % kLineBytes == 0;
  const uint32_t largest = turned ? loops.narrow_turned(tile, target.element, target.data,
                                                        target.stride, has_lines && out_of_range)
                                  : loops.narrow(tile, target.element, target.data, target.stride);
  if (!out_of_range || is_ordinary(Element::kFloat32, largest)) return;
  flush_writes();
  for (int64_t row = 0; row < tile.rows; ++row) {
    const float* values = tile.values + row * tile.stride;
    out_of_range->add(Element::kFloat32, reinterpret_cast<const std::byte*>(values), tile.columns);
    for (int64_t column = 0; column < tile.columns; ++column) {
      std::byte* place = (turned ? target.at(column, row) : target.at(row, column)).data;
      if (target.element == Element::kFloat16) store(place, 0, Float16::narrow(values[column]));
      if (target.element == Element::kBFloat16) store(place, 0, BFloat16::narrow(values[column]));
    }
  }
}

Matrix::Matrix(std::shared_ptr<const Decoder> decoder, Area area, bool transposed, Sources sources,
               std::span<const int32_t> order)
    : decoder_(std::move(decoder)), area_(area), transposed_(transposed), sources_(sources) {
  require(0 <= std::min(area.row, area.column) && 0 < std::min(area.rows, area.columns) &&
              area.rows < kLargestSize - area.row && area.columns < kLargestSize - area.column,
          "a matrix is empty or too large");
  const Decoder::Order kind = decoder_->order;
  const int64_t ordered = kind == Decoder::Order::kOfRows      ? area.rows
                          : kind == Decoder::Order::kOfColumns ? area.columns
                                                               : 0;
  const auto is_group = [&](int32_t group) { return 0 <= group && group < decoder_->groups; };
  require(std::ssize(order) == ordered && std::ranges::all_of(order, is_group),
          "a matrix's columns name groups that it lacks");
  if (!ordered) return;
  order_.resize(ordered + 2 * kMostLanes);
  std::ranges::copy(order, &order_[kMostLanes]);
}

Area Matrix::area_of(int64_t row, int64_t column, int64_t rows, int64_t columns) const {
  if (transposed_) return {area_.row + column, area_.column + row, columns, rows};
  return {area_.row + row, area_.column + column, rows, columns};
}

Reader Matrix::reader(const Sources& sources) const {
  return {*decoder_, area_, sources, order_.empty() ? nullptr : &order_[kMostLanes]};
}

// `use` gets the area of each tile. Where rows are out of order, any of them may need any group.
template <typename Use>
void Matrix::in_tiles(const Area& part, Reader& reader, Tiling tiling, Use use) const {
  if (decoder_->order == Decoder::Order::kOfRows)
    tiling.band_rows = part.rows,
    tiling.band_columns = std::min(tiling.band_columns, kTurnedColumns);
  const int64_t bottom = part.row + part.rows, right = part.column + part.columns;
  for (int64_t left = part.column; left < right; left += tiling.band_columns) {
    for (int64_t top = part.row; top < bottom; top += tiling.band_rows) {
      const int64_t end = std::min(right, left + tiling.band_columns);
      const int64_t foot = std::min(bottom, top + tiling.band_rows);
      reader.begin_band({top, left, foot - top, end - left});
      for (int64_t row = top; row < foot; row += tiling.rows) {
        for (int64_t column = left; column < end; column += tiling.columns)
          use(Area{row, column, std::min(tiling.rows, foot - row),
                   std::min(tiling.columns, end - column)});
      }
    }
  }
}

void Matrix::write(const Area& part, const Sources& sources, const Target& target,
                   Extremes* out_of_range) const {
  if (transposed_) return write_turned(part, sources, target, out_of_range);
  const Tiling tiling{kBandRows, kBandColumns, kDotRows, kTileColumns, kBandRows};
  Reader own = reader(sources);
  in_tiles(part, own, tiling, [&](const Area& area) {
    const Target here = target.at(area.row - part.row, area.column - part.column);
    if (!out_of_range && (area.column | area.columns) % kMostLanes == 0)
      return own.read_aligned(area, tiling.ahead, reinterpret_cast<float*>(here.data),
                              here.stride / sizeof(float));
    narrow(own.tile(area, area.rows, tiling.ahead), here, false, out_of_range);
  });
}

// A tile has a few cache lines for each of many rows of the target, and the CPU foresees none of
// them. So whole lines are written past the cache, which need not fetch them first. The tiles are
// large, since both the codes and the target are slow in short runs.
void Matrix::write_turned(const Area& part, const Sources& sources, const Target& target,
                          Extremes* out_of_range) const {
  const Tiling tiling{kTallBandRows, kTurnedColumns, kTallTileRows, kTurnedColumns, kTurnedRows};
  const int64_t to_line = -reinterpret_cast<uintptr_t>(target.data) % kLineBytes;
  const int64_t head = std::min(part.rows, to_line / element_size(target.element));
  Reader own = reader(sources);
  for (const auto& [top, end] : {std::pair(int64_t{0}, head), {head, part.rows}}) {
    in_tiles(
        {part.row + top, part.column, end - top, part.columns}, own, tiling, [&](const Area& area) {
          const int64_t height = parts_of(area.rows, kTurnedRows) * kTurnedRows;
          narrow(own.tile(area, height, tiling.ahead),
                 target.at(area.column - part.column, area.row - part.row), true, out_of_range);
        });
  }
  flush_writes();
}

void Matrix::multiply(const Target& inputs, const Target& outputs, int64_t tokens, bool turned,
                      const Threads& threads) const {
  require(decoder_->finds(area_, sources_), "a matrix's sources do not fit it");
  const Loops& loops = *usable_loops().front();
  const bool along_rows = turned == transposed_;
  const int64_t count = along_rows ? area_.columns : area_.rows, stride = count + kMostLanes;
  const int64_t padded = parts_of(stride, kMostLanes) * kMostLanes;
  std::vector<float> widened(tokens * padded + kMostLanes);
  float* floats =
      widened.data() + -reinterpret_cast<uintptr_t>(widened.data()) % 64 / sizeof(float);
  for (int64_t token = 0; token < tokens; ++token) {
    with_type(inputs.element, [&]<typename From>(From) {
      widen<From>(inputs.at(token, 0).data, floats + token * padded, count);
    });
  }
  const auto output = [&](int64_t token, int64_t index) {
    return reinterpret_cast<float*>(outputs.at(token, index).data);
  };
  const int64_t values = area_.rows * area_.columns;

  // Each output has one thread, and adds its terms in an order that no other token changes.
  if (along_rows) {
    return threads.share(parts_of(area_.rows, kRowsForAThread), values, [&](int64_t part) {
      const int64_t top = part * kRowsForAThread;
      const Area rows{area_.row + top, area_.column, std::min(kRowsForAThread, area_.rows - top),
                      area_.columns};
      Reader own = reader(sources_);
      const Tiling tiling{kBandRows, kBandColumns, kDotRows, kTileColumns, kBandRows};
      in_tiles(rows, own, tiling, [&](const Area& area) {
        const Tile tile = own.tile(area, kDotRows, tiling.ahead);
        for (int64_t token = 0; token < tokens; ++token)
          loops.add_dots(tile, floats + token * padded + (area.column - area_.column),
                         output(token, area.row - area_.row));
      });
    });
  }
  const int64_t for_each = parts_of(area_.columns, std::max<int64_t>(1, threads.count));
  const int64_t width = std::min(kTileColumns, parts_of(for_each, kFewestOutputs) * kFewestOutputs);
  threads.share(parts_of(area_.columns, width), values, [&](int64_t part) {
    const int64_t left = part * width;
    const Area panel{area_.row, area_.column + left, area_.rows,
                     std::min(width, area_.columns - left)};
    std::vector<float> unaligned(tokens * width + kMostLanes);
    float* sums =
        unaligned.data() + -reinterpret_cast<uintptr_t>(unaligned.data()) % 64 / sizeof(float);
    Reader own = reader(sources_);
    const Tiling tiling{kTallBandRows, width, kDotRows, width, kBandRows};
    in_tiles(panel, own, tiling, [&](const Area& area) {
      const Tile tile = own.tile(area, kDotRows, tiling.ahead);
      for (int64_t token = 0; token < tokens; ++token)
        loops.add_rows(tile, floats + token * padded + (area.row - area_.row),
                       sums + token * width + (area.column - panel.column));
    });
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t index = 0; index < panel.columns; ++index)
        output(token, left)[index] += sums[token * width + index];
    }
  });
}

}  // namespace shardload

// How a quantized matrix is stored, and the decoding of any part of it into float32.
// `Decoding` of loader/core/formulas.py has the meaning of the fields.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "coding.hpp"
#include "loops.hpp"

namespace shardload {

constexpr int64_t kLargestSize = int64_t{1} << 31;  // Products of two sizes then fit.
constexpr int kMostSources = 8, kDeepestGrid = 4;

// Throws std::invalid_argument.
void require(bool holds, const char* problem);

// Those that this CPU runs, the fastest first.
std::span<const Loops* const> usable_loops();
// For tests: leaves out those that are faster than the one of this name.
void use_loops(std::string_view name);

// A part of a matrix. Its place is that in the whole weight, which says where groups begin.
struct Area {
  int64_t row, column, rows, columns;
};

// A tensor in memory: `rows` rows of `run` bytes, which are those from `first` on of an area's.
struct Stored {
  const std::byte* data = nullptr;
  int64_t stride = 0, rows = 0, run = 0, first = 0;
};
using Sources = std::array<Stored, kMostSources>;

// (code - zero) * scale * times + bias + plus, where scale, zero and bias are decoders too.
struct Decoder {
  enum class Order { kNone, kOfColumns, kOfRows };

  int source;
  Element element;  // Of the floats, or kByte with a coding.
  std::shared_ptr<const Coding> coding;
  bool downwards;
  int64_t float_byte, float_step;  // Where the floats of a row lie.
  int64_t block_rows, block_columns, flat_width;
  std::array<std::shared_ptr<const Decoder>, 3> grids;  // Scale, zero and bias.
  float times, plus;
  bool divides;
  Order order;
  int64_t groups;  // Of an order.

  // Throws std::invalid_argument if the fields do not suit each other.
  void check() const;
  bool has_grids() const { return grids[0] || grids[1] || grids[2]; }
  int depth() const;
  // The part of the grids that an area needs.
  Area touched(const Area& area) const;
  // Whether the sources have all that an area needs. They begin with the area's first period.
  bool finds(const Area& area, const Sources& sources) const;
  // Whether each row needs only its own row of `stored`, so that those can be read apart.
  bool keeps_rows_of(int stored) const;
};

// One thread's work on an area, which is all or part of the `held` one of its sources.
// It owns nothing that needs a destructor, because a fault of a mapped file jumps past it.
class Reader {
 public:
  // `order` has the group of each held row or column, and kMostLanes more at either end.
  Reader(const Decoder& decoder, const Area& held, const Sources& sources, const int32_t* order);

  // Decodes the grids of a band, within which the next tiles lie.
  void begin_band(const Area& band);
  // The tile has `height` rows, of which those past the area's are zeros. It lasts until the next
  // one. The codes that are `ahead` rows further down are fetched meanwhile.
  Tile tile(const Area& area, int64_t height, int64_t ahead);
  // Into the caller's memory, for an area whose sides lie on multiples of kMostLanes.
  void read_aligned(const Area& area, int64_t ahead, float* values, int64_t stride);

 private:
  struct Grids {
    Area area;
    int64_t stride;
    std::array<float*, 3> values;
  };
  struct Scratch;
  class CodeRows;
  class ScaleRows;

  Grids grids_of(const Decoder& decoder, const Area& area, const Area& held, int depth);
  // It may write kMostLanes - 1 values before and after each row.
  void decode(const Decoder& decoder, const Area& area, const Area& held, const Grids& grids,
              int64_t ahead, float* values, int64_t stride);

  const Decoder& decoder_;
  const Area held_;
  const Sources& sources_;
  const int32_t* const order_;
  const std::span<const Loops* const> loops_;
  Scratch& scratch_;
  Grids grids_;
};

}  // namespace shardload

// A block of a weight as it is stored, and the two things that are done with it: writing out its
// values, and multiplying it with a few inputs. Neither keeps more than a tile in float32.
#pragma once

#include <functional>

#include "decoder.hpp"
#include "value_stats.hpp"

namespace shardload {

struct Threads {
  int64_t count;
  // Whether to take torch's OpenMP threads. They spin for a while after each of its operations, so
  // threads of our own would wait for a core.
  bool of_torch;

  // Calls `work` with each number below `parts`. For few `values` it takes only this thread.
  void share(int64_t parts, int64_t values, const std::function<void(int64_t)>& work) const;
};

// Rows of floats in memory. The stride counts bytes.
struct Target {
  std::byte* data;
  int64_t stride;
  Element element;

  Target at(int64_t row, int64_t column) const {
    return {data + row * stride + column * element_size(element), stride, element};
  }
};

// Rounds a tile into the target, and tells `out_of_range` of values that are not ordinary. Without
// that, the target is float32 that is not yet a result.
void narrow(const Tile& tile, const Target& target, bool turned, Extremes* out_of_range);

// Transposed codes are decoded this many columns at a time.
constexpr int64_t kTurnedColumns = 512;

// The sizes of bands and of their tiles, and how many rows ahead codes are fetched.
struct Tiling {
  int64_t band_rows, band_columns, rows, columns, ahead;
};

// It refers to the memory of its sources, which the caller keeps alive.
class Matrix {
 public:
  // With `transposed`, its values are the transpose of what the decoder describes. A source may be
  // left out for now. Throws std::invalid_argument unless the area and the order suit the decoder.
  Matrix(std::shared_ptr<const Decoder> decoder, Area area, bool transposed, Sources sources,
         std::span<const int32_t> order);

  const Decoder& decoder() const { return *decoder_; }
  const Area& area() const { return area_; }
  const Sources& sources() const { return sources_; }
  bool transposed() const { return transposed_; }
  int64_t rows() const { return transposed_ ? area_.columns : area_.rows; }
  int64_t columns() const { return transposed_ ? area_.rows : area_.columns; }
  // The area that has these of its values.
  Area area_of(int64_t row, int64_t column, int64_t rows, int64_t columns) const;

  // The values of a part of its area, with the first at `target`. The decoder finds `sources`.
  // `out_of_range` is as for `narrow`.
  void write(const Area& part, const Sources& sources, const Target& target,
             Extremes* out_of_range) const;
  // outputs += inputs @ values.T, or with `turned` inputs @ values. The outputs are float32.
  void multiply(const Target& inputs, const Target& outputs, int64_t tokens, bool turned,
                const Threads& threads) const;

 private:
  Reader reader(const Sources& sources) const;
  void write_turned(const Area& part, const Sources& sources, const Target& target,
                    Extremes* out_of_range) const;
  template <typename Use>
  void in_tiles(const Area& part, Reader& reader, Tiling tiling, Use use) const;

  std::shared_ptr<const Decoder> decoder_;
  Area area_;
  bool transposed_;
  Sources sources_;
  std::vector<int32_t> order_;
};

}  // namespace shardload

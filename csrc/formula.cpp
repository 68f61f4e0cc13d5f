#include "formula.hpp"

#include <algorithm>
#include <cmath>

namespace shardload {
namespace {

constexpr int64_t kRowsOfAShare = 96;  // Whole tiles, with products and without.
// Transposed rows are decoded a vector of them at a time, so this many are held if they are short.
constexpr int64_t kTurnedBandRows = 48, kLongestTurnedBand = 16384;

bool is_target(Element to) {
  return to == Element::kFloat16 || to == Element::kBFloat16 || to == Element::kFloat32;
}

}  // namespace

void Formula::add_product(Floats up, Floats down, float alpha) {
  const int64_t rank = up.size() / rows();
  require(
      rank > 0 && std::ssize(up) == rows() * rank && std::ssize(down) == rank * matrix_.columns(),
      "a formula's factors do not fit its matrix");
  products_.emplace_back(up, down, rank, alpha);
}

void Formula::set_lengths(Floats lengths, int64_t first, int64_t count, size_t measured,
                          size_t scaled) {
  require(0 < measured && measured <= scaled && scaled <= products_.size(),
          "a formula lacks the products of its lengths");
  require(std::ssize(lengths) == rows() && 0 <= first && 0 < count &&
              count <= matrix_.columns() - first,
          "a formula's lengths do not fit its matrix");
  lengths_.assign(lengths.begin(), lengths.end());
  first_kept_ = first, kept_ = count, measured_ = measured, scaled_ = scaled;
}

bool Formula::streams(const Stored& codes, Element to) const {
  const Decoder& decoder = matrix_.decoder();
  Sources sources = matrix_.sources();
  sources[decoder.source] = codes;
  // A product needs whole rows of the result, and rows of the codes must be some of those.
  const bool has_rows = matrix_.transposed() ? products_.empty() : !decoder.downwards;
  return is_target(to) && has_rows && decoder.keeps_rows_of(decoder.source) &&
         decoder.finds(matrix_.area(), sources);
}

int64_t Formula::rows_in_a_period() const {
  const Decoder& decoder = matrix_.decoder();
  return decoder.downwards ? decoder.coding->period_bytes / 4 : 1;
}

Area Formula::area_of_codes(int64_t first, int64_t count) const {
  const Area& all = matrix_.area();
  if (!matrix_.decoder().downwards) return {all.row + first, all.column, count, all.columns};
  const int64_t values = matrix_.decoder().coding->period_values, words = rows_in_a_period();
  const int64_t top = std::max(all.row, (all.row / values + first / words) * values);
  const int64_t end = (all.row / values + (first + count + words - 1) / words) * values;
  return {top, all.column, std::min(end, all.row + all.rows) - top, all.columns};
}

// Transposed codes write to every row. Each piece begins at its own share of those, or else all
// threads would fault on the same page at once, and each would fill one with zeros.
std::pair<int64_t, int64_t> Formula::rows_begun_by(int64_t first, int64_t count) const {
  if (!matrix_.transposed()) return {first, count};
  const Area &all = matrix_.area(), own = area_of_codes(first, count);
  const auto share = [&](int64_t row) {
    const int64_t place = (row - all.row) * rows() / all.rows;
    return place == rows() ? place : place - place % kTurnedColumns;
  };
  return {share(own.row), share(own.row + own.rows) - share(own.row)};
}

void Formula::apply(const Stored& codes, const Target& target, Extremes& out_of_range) const {
  Sources sources = matrix_.sources();
  sources[matrix_.decoder().source] = codes;
  if (!matrix_.transposed())
    return write_rows(codes.first, codes.rows, sources, target, out_of_range);
  const Area own = area_of_codes(codes.first, codes.rows);
  const int64_t column = own.row - matrix_.area().row;
  const int64_t begin = rows_begun_by(codes.first, codes.rows).first;
  for (const auto& [top, end] : {std::pair(begin, rows()), {0, begin}})
    matrix_.write(matrix_.area_of(top, column, end - top, own.rows), sources,
                  target.at(top, column), &out_of_range);
}

Extremes Formula::apply_now(const Target& target, const Threads& threads) const {
  require(is_target(target.element) && matrix_.decoder().finds(matrix_.area(), matrix_.sources()),
          "a formula does not suit its sources or its target");
  const bool is_tall = rows() >= kTurnedColumns * threads.count;
  const int64_t height = matrix_.transposed() && is_tall ? kTurnedColumns : kRowsOfAShare;
  std::vector<Extremes> found((rows() + height - 1) / height);
  threads.share(found.size(), rows() * matrix_.columns(), [&](int64_t share) {
    write_rows(share * height, std::min(height, rows() - share * height), matrix_.sources(), target,
               found[share]);
  });
  Extremes all;
  for (const Extremes& some : found) {
    all.largest = std::max(all.largest, some.largest);
    all.has_nan |= some.has_nan, all.has_infinity |= some.has_infinity;
  }
  return all;
}

void Formula::write_rows(int64_t first, int64_t count, const Sources& sources, const Target& target,
                         Extremes& out_of_range) const {
  const int64_t width = matrix_.columns(), end = first + count;
  if (products_.empty())
    return matrix_.write(matrix_.area_of(first, 0, count, width), sources, target.at(first, 0),
                         &out_of_range);

  // Rows that get a length are held whole until it is known. Others leave a tile at a time.
  const bool has_bands = matrix_.transposed() && width <= kLongestTurnedBand;
  const bool holds_rows = has_bands || !lengths_.empty();
  const int64_t height = has_bands ? kTurnedBandRows : kUpdateRows;
  const int64_t tiles = holds_rows ? (width + kUpdateColumns - 1) / kUpdateColumns : 1;
  const int64_t stride = tiles * kUpdateColumns + 16;  // Padded against cache conflicts.
  thread_local std::vector<float> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), height * stride + 16));
  float* held = scratch.data() + -reinterpret_cast<uintptr_t>(scratch.data()) % 64 / sizeof(float);
  for (int64_t top = first; top < end; top += height) {
    const int64_t rows = std::min(height, end - top);
    const auto add = [&](size_t from, size_t to, float* tile, int64_t left, int64_t columns) {
      for (int64_t row = 0; row < rows; row += kUpdateRows) {
        for (size_t index = from; index < to; ++index)
          products_[index].add_to(tile + row * stride, stride, top + row, left, columns);
      }
    };
    for (int64_t left = 0; left < width; left += kUpdateColumns) {
      const int64_t columns = std::min(kUpdateColumns, width - left);
      float* tile = held + holds_rows * left;
      matrix_.write(matrix_.area_of(top, left, rows, columns), sources,
                    {reinterpret_cast<std::byte*>(tile), stride * 4, Element::kFloat32}, nullptr);
      add(0, lengths_.empty() ? products_.size() : measured_, tile, left, columns);
      if (lengths_.empty())
        narrow({tile, stride, rows, columns}, target.at(top, left), false, &out_of_range);
    }
    if (lengths_.empty()) continue;
    float factors[kTurnedBandRows];
    for (int64_t row = 0; row < rows; ++row) {
      const float length = std::sqrt(sum_of_squares(held + row * stride, width));
      factors[row] = lengths_[top + row] / length;
    }
    const int64_t left = first_kept_ - first_kept_ % kPanelColumns;
    add(measured_, scaled_, held + left, left, first_kept_ + kept_ - left);
    for (int64_t row = 0; row < rows; ++row)
      multiply(held + row * stride + first_kept_, kept_, factors[row]);
    add(scaled_, products_.size(), held + left, left, first_kept_ + kept_ - left);
    narrow({held + first_kept_, stride, rows, kept_}, target.at(top, 0), false, &out_of_range);
  }
}

}  // namespace shardload

#include "coding.hpp"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace shardload {
namespace {

constexpr int64_t kLargestPeriod = 1 << 16;
constexpr int kLargestLookup = 256;  // In values of a period.
constexpr int kMostFields = 4, kMostBits = 16;

}  // namespace

Codebook::Codebook(int64_t bytes, const std::vector<BitField>& fields, int length,
                   std::vector<float> entries, std::vector<int> firsts)
    : period_bytes(bytes),
      length_(length),
      fields_(fields.size()),
      entries_(std::move(entries)),
      firsts_(std::move(firsts)) {
  const auto require = [](bool holds) {
    if (!holds) throw std::invalid_argument("a codebook is malformed");
  };
  require(0 < bytes && bytes <= kLargestPeriod && 0 < fields_ && fields_ <= kMostFields);
  require(length == 1 || length == 4 || length == 8);
  const size_t count = fields[0].second.size();
  if (firsts_.empty()) firsts_.resize(count);
  require(0 < count && firsts_.size() == count && period_values() <= kLargestLookup);
  parts_.resize(count * fields_);
  int bits = 0;
  for (int field = 0; field < fields_; ++field) {
    const auto& [width, positions] = fields[field];
    require(0 < width && width <= std::min(8, kMostBits - bits) && positions.size() == count);
    for (size_t code = 0; code < count; ++code) {
      const int at = positions[code];
      require(0 <= at && at <= 8 * bytes - width);
      parts_[code * fields_ + field] = {at / 8, kMostBits + at % 8 - bits,
                                        ((1 << width) - 1) << bits};
    }
    bits += width;
  }
  for (const int first : firsts_)
    require(0 <= first && (first + (int64_t{1} << bits)) * length <= std::ssize(entries_));
}

template <int kLength, int kFields, bool kMultiplies>
void Codebook::look_up(const std::byte* period, float* __restrict values) const {
  const Part* part = parts_.data();
  const float* const entries = entries_.data();
  for (const int first : firsts_) {
    uint32_t code = 0;
    for (int field = 0; field < kFields; ++field, ++part)
      code |=
          uint32_t{load<uint16_t>(period + part->byte, 0)} << kMostBits >> part->shift & part->mask;
    const float* __restrict entry = entries + (first + code) * size_t{kLength};
    for (int n = 0; n < kLength; ++n) values[n] = kMultiplies ? values[n] * entry[n] : entry[n];
    values += kLength;
  }
}

void Codebook::look_up(const std::byte* period, float* values, bool multiplies) const {
  const auto with_sizes = [&]<int kLength, int kFields> {
    multiplies ? look_up<kLength, kFields, true>(period, values)
               : look_up<kLength, kFields, false>(period, values);
  };
  const auto with_length = [&]<int kLength> {
    fields_ == 1   ? with_sizes.template operator()<kLength, 1>()
    : fields_ == 2 ? with_sizes.template operator()<kLength, 2>()
    : fields_ == 3 ? with_sizes.template operator()<kLength, 3>()
                   : with_sizes.template operator()<kLength, kMostFields>();
  };
  length_ == 8   ? with_length.template operator()<8>()
  : length_ == 4 ? with_length.template operator()<4>()
                 : with_length.template operator()<1>();
}

Coding::Coding(std::vector<Codebook> books) : books_(std::move(books)) {
  if (books_.empty()) throw std::invalid_argument("a coding is malformed");
  period_bytes = books_[0].period_bytes, period_values = books_[0].period_values();
  for (const Codebook& book : books_)
    if (book.period_bytes != period_bytes || book.period_values() != period_values)
      throw std::invalid_argument("a coding is malformed");
}

void Coding::look_up(const std::byte* bytes, int64_t first, int64_t count, float* values) const {
  float spare[kLargestLookup];
  for (; count > 0; bytes += period_bytes, first = 0) {
    const int64_t taken = std::min(count, period_values - first);
    float* const whole = taken == period_values ? values : spare;
    for (const Codebook& book : books_) book.look_up(bytes, whole, &book != books_.data());
    if (whole == spare) std::copy_n(spare + first, taken, values);
    values += taken, count -= taken;
  }
}

Coding::Coding(int64_t bytes, std::vector<Field> parts, int flipped, int subtracted,
               std::vector<float> table)
    : period_bytes(bytes),
      period_values(parts.empty() ? 0 : parts[0].second.size()),
      fields(std::move(parts)),
      flip(flipped),
      offset(subtracted),
      has_table(!table.empty()) {
  bool fits =
      0 < std::min(period_values, bytes) && std::max(period_values, bytes) <= kLargestPeriod;
  for (const auto& [width, positions] : fields) {
    fits = fits && 0 < width && width <= 8 - bits && std::ssize(positions) == period_values;
    for (const int at : positions) fits = fits && 0 <= at && at <= 8 * bytes - width;
    if (fits) bits += width, widths.push_back(width);
  }
  fits = fits && flip >> bits == 0 && -kLargestPeriod < offset && offset < kLargestPeriod;
  if (!fits || (has_table && std::ssize(table) != 1 << bits))
    throw std::invalid_argument("a coding is malformed");

  for (int index = 0; index < std::max(32, 1 << bits); ++index) {
    const int code = index % (1 << bits);
    meanings.push_back(has_table ? table[code] : (code ^ flip) - offset);
  }
  cycles_ = {plan_cycle(4), plan_cycle(8), plan_cycle(16)};
}

WindowCycle Coding::plan_cycle(int64_t lanes) const {
  const int64_t values = std::lcm(period_values, lanes);
  WindowCycle cycle{values, values / period_values * period_bytes, {}};
  for (int64_t first = 0; first < values; first += lanes) {
    for (const auto& [width, positions] : fields) {
      std::vector<int64_t> places;
      for (int64_t index = first; index < first + lanes; ++index)
        places.push_back(index / period_values * 8 * period_bytes +
                         positions[index % period_values]);
      Window& window = cycle.windows.emplace_back(Window{{}, std::ranges::min(places) / 8});
      for (int64_t lane = 0; lane < lanes; ++lane) {
        const int64_t place = places[lane] - 8 * window.byte, last = (place + width - 1) / 8;
        if (last >= kWindowBytes) return {};
        window.lanes[lane] = (8 + place % 8) | place / 8 << 8 | last << 16;
      }
    }
  }
  return cycle;
}

void Coding::decode_singly(const std::byte* bytes, int64_t first, int64_t count,
                           float* values) const {
  if (!books_.empty()) return look_up(bytes, first, count, values);
  for (int64_t done = 0, index = first; done < count; ++done) {
    int code = 0, low = 0;
    for (const auto& [width, positions] : fields) {
      const int at = positions[index];
      const int pair = load<uint8_t>(bytes, at / 8) | load<uint8_t>(bytes, (at + width - 1) / 8)
                                                          << 8;
      code |= (pair >> at % 8 & ((1 << width) - 1)) << low;
      low += width;
    }
    values[done] = meanings[code];
    if (++index == period_values) index = 0, bytes += period_bytes;
  }
}

}  // namespace shardload

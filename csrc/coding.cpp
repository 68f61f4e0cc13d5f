#include "coding.hpp"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace shardload {
namespace {

constexpr int64_t kLargestPeriod = 1 << 16;

}  // namespace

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

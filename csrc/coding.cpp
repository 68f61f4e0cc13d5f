#include "coding.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardload {
namespace {

constexpr int64_t kLargestPeriod = 1 << 16, kWindowBytes = 16;

}  // namespace

Coding::Coding(int64_t period_bytes, std::vector<Field> fields, int flip, int offset,
               std::vector<float> table)
    : fields_(std::move(fields)), flip_(flip), offset_(offset), has_table_(!table.empty()) {
  const int64_t count = fields_.empty() ? 0 : fields_[0].second.size();
  bool fits = 0 < std::min(count, period_bytes) && std::max(count, period_bytes) <= kLargestPeriod;
  for (const auto& [width, positions] : fields_) {
    fits = fits && 0 < width && width <= 8 - bits_ && std::ssize(positions) == count;
    for (const int at : positions) fits = fits && 0 <= at && at <= 8 * period_bytes - width;
    if (fits) bits_ += width;
  }
  fits = fits && flip >> bits_ == 0 && -kLargestPeriod < offset && offset < kLargestPeriod;
  if (!fits || (has_table_ && std::ssize(table) != 1 << bits_))
    throw std::invalid_argument("a coding is malformed");

  for (int code = 0; code < 1 << bits_; ++code)
    meanings_[code] = has_table_ ? table[code] : (code ^ flip) - offset;
  period_values_ = std::lcm<int64_t>(count, 8);
  period_bytes_ = period_bytes * (period_values_ / count);
  for (auto& [width, positions] : fields_) {
    for (int64_t index = count; index < period_values_; ++index)
      positions.push_back(positions[index - count] + 8 * period_bytes);
  }
  plan_windows();
}

float Coding::decode_one(std::span<const std::byte> row, int64_t index) const {
  const auto byte = [&](size_t at) { return at < row.size() ? std::to_integer<int>(row[at]) : 0; };
  int code = 0, low = 0;
  for (const auto& [width, positions] : fields_) {
    const int position = positions[index % period_values_];
    const int64_t at = index / period_values_ * period_bytes_ + position / 8;
    code |= ((byte(at) | byte(at + 1) << 8) >> position % 8 & ((1 << width) - 1)) << low;
    low += width;
  }
  return meanings_[code];
}

#ifdef __x86_64__
void Coding::plan_windows() {
  if (!__builtin_cpu_supports("avx2") || fields_.size() > 2) return;
  for (int64_t first = 0; first < period_values_; first += 8) {
    for (const auto& [width, positions] : fields_) {
      const std::span octet(&positions[first], 8);
      Window& window = windows_.emplace_back(Window{std::ranges::min(octet) / 8, {}, {}});
      window.shuffle.fill(-1);  // Gives a zero.
      for (int lane = 0; lane < 8; ++lane) {
        const int64_t last = (octet[lane] + width - 1) / 8 - window.byte;
        if (last >= kWindowBytes) return windows_.clear();
        window.shuffle[4 * lane] = octet[lane] / 8 - window.byte;
        window.shuffle[4 * lane + 1] = last;
        window.shifts[lane] = octet[lane] % 8;
      }
    }
  }
}

// `first` and `count` are multiples of 8.
template <size_t kFields>
__attribute__((target("avx2"))) void Coding::decode_octets(std::span<const std::byte> row,
                                                           int64_t first, int64_t count,
                                                           float* __restrict values) const {
  const __m256i flip = _mm256_set1_epi32(flip_), offset = _mm256_set1_epi32(offset_);
  const __m256 lower = _mm256_loadu_ps(&meanings_[0]), upper = _mm256_loadu_ps(&meanings_[8]);
  const __m256i masks[] = {_mm256_set1_epi32((1 << fields_.front().first) - 1),
                           _mm256_set1_epi32((1 << fields_.back().first) - 1)};
  const __m256i low_bits = _mm256_set1_epi32(fields_.front().first);
  const Window *begin = windows_.data(), *end = begin + windows_.size();
  const Window* window = begin + first % period_values_ / 8 * kFields;
  const int64_t size = row.size(), step = period_bytes_, table_bits = has_table_ ? bits_ : 0;
  int64_t period = first / period_values_ * step;
  for (int64_t index = 0; index < count; index += 8) {
    __m256i codes = _mm256_setzero_si256();
    for (size_t field = 0; field < kFields; ++field, ++window) {
      const int64_t at = period + window->byte;
      __m128i bytes;
      if (at + kWindowBytes <= size) [[likely]] {
        bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(row.data() + at));
      } else {
        std::byte tail[kWindowBytes] = {};
        for (int64_t next = at; next < size; ++next) tail[(next - at) % kWindowBytes] = row[next];
        bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(tail));
      }
      const auto* shuffle = reinterpret_cast<const __m256i*>(window->shuffle.data());
      const auto* shifts = reinterpret_cast<const __m256i*>(window->shifts.data());
      __m256i part = _mm256_broadcastsi128_si256(bytes);
      part = _mm256_shuffle_epi8(part, _mm256_loadu_si256(shuffle));
      part = _mm256_srlv_epi32(part, _mm256_loadu_si256(shifts)) & masks[field];
      codes |= field ? _mm256_sllv_epi32(part, low_bits) : part;
    }
    if (window == end) window = begin, period += step;

    __m256 meant;
    if (table_bits == 0) {
      meant = _mm256_cvtepi32_ps(_mm256_sub_epi32(codes ^ flip, offset));
    } else if (table_bits <= 4) {
      const __m256 is_upper = _mm256_castsi256_ps(_mm256_slli_epi32(codes, 28));
      meant = _mm256_blendv_ps(_mm256_permutevar8x32_ps(lower, codes),
                               _mm256_permutevar8x32_ps(upper, codes), is_upper);
    } else {
      meant = _mm256_i32gather_ps(meanings_.data(), codes, sizeof(float));
    }
    _mm256_storeu_ps(values + index, meant);
  }
}
#else
void Coding::plan_windows() {}
#endif

void Coding::decode(std::span<const std::byte> row, int64_t first, int64_t count,
                    float* values) const {
  int64_t done = 0;
#ifdef __x86_64__
  if (!windows_.empty()) {
    for (; done < count && (first + done) % 8; ++done) values[done] = decode_one(row, first + done);
    const int64_t whole = (count - done) / 8 * 8;
    if (fields_.size() == 1)
      decode_octets<1>(row, first + done, whole, values + done);
    else
      decode_octets<2>(row, first + done, whole, values + done);
    done += whole;
  }
#endif
  for (; done < count; ++done) values[done] = decode_one(row, first + done);
}

}  // namespace shardload

#include "movers.hpp"

#include <algorithm>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardload {
namespace {

// For loops that the compiler would not vectorise with a prefetch in them.
SHARDLOAD_INLINE void prefetch_start(const std::byte* run, int64_t bytes) {
  constexpr int64_t kMost = 2048;
  for (int64_t at = 0; at < std::min(bytes, kMost); at += kLineBytes) __builtin_prefetch(run + at);
  __builtin_prefetch(run + bytes - 1);
}

// Every conversion passes through float32. For float64 to a 16-bit type that rounds twice, as
// torch does.
template <typename From, typename To>
SHARDLOAD_VECTORISED uint64_t convert(const std::byte* source, std::byte* target, int64_t count,
                                      int64_t ahead) {
  using Bits = typename From::Bits;
  prefetch_start(source + ahead, count * sizeof(Bits));
  Bits largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Bits bits = load<Bits>(source, i);
    store(target, i, To::narrow(static_cast<float>(From::widen(bits))));
    largest = std::max<Bits>(largest, bits & kWithoutSign<Bits>);
  }
  return largest;
}

template <typename Bits, bool kWrites>
SHARDLOAD_VECTORISED uint64_t copy(const std::byte* source, std::byte* target, int64_t count,
                                   int64_t ahead) {
  prefetch_start(source + ahead, count * sizeof(Bits));
  Bits largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Bits bits = load<Bits>(source, i);
    if constexpr (kWrites) store(target, i, bits);
    largest = std::max<Bits>(largest, bits & kWithoutSign<Bits>);
  }
  return largest;
}

uint64_t copy_bytes(const std::byte* source, std::byte* target, int64_t count, int64_t ahead) {
  prefetch_start(source + ahead, count);
  std::memcpy(target, source, count);
  return 0;
}

uint64_t skip_bytes(const std::byte*, std::byte*, int64_t, int64_t) { return 0; }

#ifdef __x86_64__
// Compilers do not write past the cache by themselves, which spares reading the target first.
template <typename Bits, bool kInspects, bool kStreams>
__attribute__((target("avx2"))) uint64_t copy_lines(const std::byte* source, std::byte* target,
                                                    int64_t count, int64_t ahead) {
  typedef Bits Lanes __attribute__((vector_size(32)));
  constexpr int64_t kSize = sizeof(Bits);
  constexpr Mover kRest = kInspects ? copy<Bits, true> : copy_bytes;
  const int64_t bytes = count * kSize, lead = -reinterpret_cast<uintptr_t>(target) % kLineBytes;
  if (lead % kSize || bytes < lead + kLineBytes) return kRest(source, target, count, ahead);
  Lanes lanes = {};
  int64_t at = lead;
  for (; at + kLineBytes <= bytes; at += kLineBytes) {
    __builtin_prefetch(source + at + ahead);
    for (int64_t half = at; half < at + kLineBytes; half += sizeof(Lanes)) {
      const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source + half));
      auto* place = reinterpret_cast<__m256i*>(target + half);
      kStreams ? _mm256_stream_si256(place, bits) : _mm256_store_si256(place, bits);
      const Lanes magnitudes = reinterpret_cast<Lanes>(bits) & kWithoutSign<Bits>;
      if constexpr (kInspects) lanes = lanes > magnitudes ? lanes : magnitudes;
    }
  }
  __builtin_prefetch(source + bytes - 1 + ahead);
  Bits each[sizeof(Lanes) / kSize], most = 0;
  std::memcpy(each, &lanes, sizeof each);
  for (const Bits lane : each) most = std::max(most, lane);
  uint64_t largest = most;
  if (lead) largest = std::max(largest, kRest(source, target, lead / kSize, ahead));
  if (at < bytes)
    largest = std::max(largest, kRest(source + at, target + at, count - at / kSize, ahead));
  return largest;
}
#endif

template <typename Bits, bool kInspects>
Mover find_copier(Writes writes) {
  if (writes == Writes::kNone) return kInspects ? copy<Bits, false> : skip_bytes;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    if (writes == Writes::kStreaming) return copy_lines<Bits, kInspects, true>;
    if (kInspects) return copy_lines<Bits, true, false>;
  }
#endif
  return kInspects ? copy<Bits, true> : copy_bytes;
}

}  // namespace

Mover find_mover(Element from, Element to, Writes writes) {
  if (!is_known(from) || !is_known(to)) return nullptr;
  if (from == Element::kByte || to == Element::kByte)
    return from == to ? find_copier<uint8_t, false>(writes) : nullptr;
  return with_type(from, [&]<typename From>(From) -> Mover {
    if (from == to) return find_copier<typename From::Bits, true>(writes);
    return with_type(to, [&]<typename To>(To) -> Mover {
      if constexpr (Narrowable<From> && Narrowable<To>) {
        if (writes != Writes::kNone) return convert<From, To>;
      }
      return nullptr;
    });
  });
}

void flush_writes() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace shardload

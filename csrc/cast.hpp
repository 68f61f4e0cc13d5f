// Conversions between floating-point types, bit for bit as torch does them on a CPU.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardload {

// Whatever needs no conversion moves as kByte.
enum class Element : int64_t { kByte, kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr int64_t element_size(Element element) {
  constexpr int64_t kSizes[] = {1, 2, 2, 4, 8};
  return kSizes[static_cast<int64_t>(element)];
}

// Moves `count` elements; neither side needs alignment. True if a finite value became infinite.
using Converter = bool (*)(const std::byte* source, std::byte* target, int64_t count);

// Null where there is no such conversion.
Converter find_converter(Element from, Element to);

}  // namespace shardload

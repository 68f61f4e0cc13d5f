#include "descriptors.hpp"

namespace shardload {

void Descriptors::add(const Copy& scatter, Buffer target) {
  const bool is_cast = scatter.from != scatter.to;
  const int64_t size = element_size(scatter.to), unit = is_cast ? size : 1;
  const int64_t address = reinterpret_cast<intptr_t>(target.data()) + scatter.target_offset;
  const int64_t run = scatter.run * size / unit, stride = scatter.target_stride / unit;
  const int64_t width = is_cast ? kAlignedFloats : kAlignedBytes;
  const bool aligned = address % kAlignedBytes == 0 && run % width == 0 && stride % width == 0;
  const int64_t group = aligned ? width : 1, groups = scatter.rows * (run / group);
  rows.push_back({tiles, scatter.source_offset, address, groups, run / group, stride / group,
                  aligned, is_cast ? scatter.from : Element::kByte,
                  is_cast ? scatter.to : Element::kByte});
  tiles += (groups + kTileGroups - 1) / kTileGroups;
  has_casts |= is_cast;
}

}  // namespace shardload

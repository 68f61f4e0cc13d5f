// The inner loops of decoding. They are written once, in loops_body.hpp, and compiled for each
// instruction set, of which the CPU's best is chosen at run time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "elements.hpp"

namespace shardload {

constexpr int64_t kMostLanes = 16, kWindowBytes = 16;
constexpr int64_t kDotRows = 4;      // Of a tile that is multiplied.
constexpr int64_t kTurnedRows = 32;  // Of a tile that is transposed: a cache line of the target.

// How one field of a vector's codes is taken from the kWindowBytes at `byte`. From the lowest byte
// up, a lane has 8 + the field's shift, and the places of its first and its last byte.
struct alignas(64) Window {
  uint32_t lanes[kMostLanes];
  int64_t byte;
};

enum class Codes {
  kFloats,    // Of `element`, side by side.
  kSpaced,    // Of `element`, `step` bytes apart.
  kStream,    // One field of at most 4 bits, with the same window for every vector.
  kNibbles,   // The same, with a cycle of windows.
  kFields,    // Any fields that have windows.
  kDownwards  // The same bits of neighbouring 32-bit words.
};

enum class Scales {
  kNone,
  kRuns,          // A scale for every 2^`group_shift` values,
  kRunsWithBias,  // and a bias,
  kRunsWithAll,   // or any of the terms.
  kEachWithZero,  // A scale and a zero for each value,
  kEachWithAll    // or any of the terms.
};

// A part of one row, in whole vectors.
struct Run {
  int64_t count;
  float* values;
  const std::byte* codes;
  int64_t ahead;  // So many bytes after the codes lie some that will soon be wanted.
  int64_t step;   // The bytes of a cycle of windows, or between floats.
  Element element;
  const Window *window, *first_window, *end_window;
  const std::byte* next_words;  // For kDownwards: null, unless the codes run on into these.
  int shift;                    // For kDownwards.
  int fields, bits, flip, offset;
  const int* widths;
  const float* meanings;  // Of all codes, repeated to at least 32.
  bool has_table;

  const float *scale, *zero, *bias;
  int64_t in_group;  // The values of the first group that lie before the run.
  int group_shift;
  float times, plus;
  bool divides;
};

// Float32 values in the cache. Zeros follow each row up to a whole vector, and follow the rows up
// to the number that a loop takes at a time.
struct Tile {
  const float* values;
  int64_t stride, rows, columns;
};

struct Loops {
  using Decode = void (*)(const Run&);

  const char* name;
  int64_t lanes;
  // Null for a rare pair, which takes two passes: with kNone, and then over kFloats.
  Decode (*find)(Codes, Element, Scales);
  // values[i] = table[indices[i]], in whole vectors. The table can be read 31 past its size.
  void (*pick)(const float* table, int64_t size, const int32_t* indices, int64_t count,
               float* values);
  // These return the bits of the largest magnitude. What they write for a NaN is not torch's.
  uint32_t (*narrow)(const Tile&, Element to, std::byte* target, int64_t stride);
  // With `past_cache`, each row of the target begins on a cache line.
  uint32_t (*narrow_turned)(const Tile&, Element to, std::byte* target, int64_t stride,
                            bool past_cache);
  // For kDotRows rows: outputs[row] += tile[row] . inputs, and outputs += inputs[row] * tile[row].
  void (*add_dots)(const Tile&, const float* inputs, float* outputs);
  void (*add_rows)(const Tile&, const float* inputs, float* outputs);
};

extern const Loops kPortableLoops, kAvx2Loops, kAvx512Loops;

}  // namespace shardload

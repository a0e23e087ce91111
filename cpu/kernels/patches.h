// Lists where the patches of a block of positions lie, for a multiplier that reads them in place.
//
// Patches that miss the same taps share tiles. Each side of an image takes one of its corners, so
// the sides of a 7 x 7 image are one tile each:
//
//     0 0 0 0 0 0 1
//     3 . . . . . 1        .  and what is left of a side after its whole tiles: any tile
//     3 . . . . . 1
//           ...
//     3 2 2 2 2 2 2
#pragma once

#include "../multipliers/multiplier.h"
#include "staging.h"

namespace octavo {
namespace {

// The taps along one axis that read the input, as bits `spacing` apart.
OCTAVO_INLINE uint64_t taps_inside(const Axis& axis, Index position, Index spacing) {
  uint64_t bits = 0;
  for (Index tap = 0; tap < axis.size; ++tap) {
    const Index at = position * axis.stride + tap * axis.dilation - axis.before;
    bits |= uint64_t{at >= 0 && at < axis.extent} << tap * spacing;
  }
  return bits;
}

constexpr int kSides = 4;

// kSides if it lies on none.
OCTAVO_INLINE int side_of(bool top, bool right, bool bottom, bool left) {
  return top && !right ? 0 : right && !bottom ? 1 : bottom && !left ? 2 : left ? 3 : kSides;
}

// Of an image with two axes. `taps_in` finds the results.
[[gnu::noinline]] void list_patches(const ConvArguments& a, const Operands& operands, Index first,
                                    Index count, std::byte* scratch) {
  const Axis height = a.geometry.height, width = a.geometry.width;
  const Index pixel = a.geometry.channels, line = width.extent * pixel;
  Index* offset = reinterpret_cast<Index*>(scratch);
  for (Index h = 0; h < height.size; ++h) {
    for (Index w = 0; w < width.size; ++w) {
      *offset++ = h * height.dilation * line + w * width.dilation * pixel;
    }
  }
  fill_ahead(reinterpret_cast<uint8_t*>(offset), pixel / a.groups, zero_of<uint8_t>(operands));

  Patch unsorted[kMostPatches];
  uint8_t sides[kMostPatches];
  Index sizes[kSides + 1] = {};
  for (Index row = 0; row < count;) {
    const Box box = row_segment(a.geometry, first + row, count - row);
    const Index top = box.plane * height.extent + box.row * height.stride - height.before;
    const uint64_t down = taps_inside(height, box.row, width.size);
    for (Index column = box.column; column < box.column + box.columns; ++column, ++row) {
      const Index left = column * width.stride - width.before;
      const bool whole = left >= 0 && left + span(width, 1) <= width.extent;
      const uint64_t across =
          whole ? ~uint64_t{0} >> (64 - width.size) : taps_inside(width, column, 1);
      unsorted[row] = {top * line + left * pixel, down * across, row};
      sides[row] = side_of(!(down & 1), !(across >> (width.size - 1)),
                           !(down >> (height.size - 1) * width.size), !(across & 1));
      ++sizes[sides[row]];
    }
  }

  Patch* next[kSides + 1] = {reinterpret_cast<Patch*>(scratch + a.patches_at)};
  for (int side = 0; side < kSides; ++side) {
    sizes[side] -= sizes[side] % kTileRows;
    next[side + 1] = next[side] + sizes[side];
  }
  for (Index row = 0; row < count; ++row) {
    *next[sizes[sides[row]]-- > 0 ? sides[row] : kSides]++ = unsorted[row];
  }
}

OCTAVO_INLINE Taps taps_in(const ConvArguments& a, const std::byte* scratch) {
  const Index count = taps(a.geometry);
  return {reinterpret_cast<const Patch*>(scratch + a.patches_at),
          reinterpret_cast<const Index*>(scratch), count, scratch + count * sizeof(Index)};
}

}  // namespace
}  // namespace octavo

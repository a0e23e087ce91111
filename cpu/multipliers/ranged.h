// Tiles of quads whose rows have ranges of their own, taken to float32 from the registers. They
// give what finish_ranged of kernels/epilogue.h gives.
//
// A float32 result is rarely in cache, so each tile prefetches its lines while it multiplies.
#pragma once

#include "tiles.h"

namespace octavo {
namespace {

OCTAVO_INLINE void prefetch_panel_row(const float* row) {
  OCTAVO_UNROLL
  for (Index column = 0; column < kPanelWidth; column += 16) __builtin_prefetch(row + column);
}

// Returns the number of rows that it has finished.
template <bool kResidual, int kRows = kTileRows>
[[gnu::noinline]] Index finish_ranged_tiles(Multiplication& m, const RangedDestination& to,
                                            Index first = 0) {
  const std::byte* ahead = m.ahead;
  for (; takes_tile(kRows, m.row_count - first); first += kRows) {
    const Range* const ranges = to.ranges + first;
    I32 sum[kRows][kPanelVectors];
    OCTAVO_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const I32 zero = round_to_int(splat<F32>(ranges[r].zero));
      OCTAVO_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) sum[r][v] = zero * start_of(m, v);
      prefetch_panel_row(to.result + (first + r) * to.stride);
      if constexpr (kResidual) prefetch_panel_row(to.residual + (first + r) * to.stride);
    }
    add_steps<Product::kQuad>(m, m.rows + first * m.row_stride, sum, ahead);
    const RangedDestination d = to;  // a copy, which no store can change
    OCTAVO_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float scale = ranges[r].scale;
      OCTAVO_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Index column = v * kLanes, at = (first + r) * d.stride + column;
        F32 y = fma(to_float(sum[r][v]), scale * load<F32>(d.multipliers + column),
                    load<F32>(d.biases + column));
        if constexpr (kResidual) y += load<F32>(d.residual + at);
        store(d.result + at, y);
      }
    }
  }
  m.ahead = ahead;
  if constexpr (kRows > 3) return finish_ranged_tiles<kResidual, kRows - 1>(m, to, first);
  return first;
}

Index multiply_ranged(Multiplication& m, const RangedDestination& to) {
  return to.residual ? finish_ranged_tiles<true>(m, to) : finish_ranged_tiles<false>(m, to);
}

}  // namespace
}  // namespace octavo

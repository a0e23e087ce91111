// Tiles of quads that read a conv's patches where they lie, one tap after the other.
//
// Nothing is gathered, and where padding is the byte 0, a tile leaves out the taps that are padding
// in all its rows. That is 16% of a 3x3 layer's products at 7 x 7.
#pragma once

#include "tiles.h"

namespace octavo {
namespace {

template <int kVectors, int kRows = kTileRows>
[[gnu::noinline]] void multiply_patches(Multiplication& m, const Taps& taps, Index row = 0) {
  constexpr Index kStepBytes = kVectors * kVectorBytes;
  const Index tap_bytes = 4 * m.steps / taps.count, ahead_step = min(m.ahead_step, 64);
  const std::byte* ahead = m.ahead;
  for (; takes_tile(kRows, m.row_count - row); row += kRows) {
    const Patch* const patches = taps.patches + row;
    uint64_t needed = taps.padding[0] == std::byte{0} ? 0 : ~uint64_t{0} >> (64 - taps.count);
    OCTAVO_UNROLL
    for (int r = 0; r < kRows; ++r) needed |= patches[r].inside;
    I32 sum[kRows][kVectors];
    start_tile(m, sum);
    for (; needed; needed &= needed - 1) {
      const int tap = __builtin_ctzll(needed);
      const std::byte* rows[kRows];
      OCTAVO_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Index at = patches[r].first + taps.offsets[tap];
        rows[r] = patches[r].inside >> tap & 1 ? m.rows + at : taps.padding;
      }
      const std::byte* panel = m.panel + tap * (tap_bytes / 4 * kStepBytes);
      Index at = 0;
      do {
        __builtin_prefetch(ahead, 0, 2);
        step_tile<Product::kQuad>([&](int r) OCTAVO_FLAT { return rows[r] + at; }, panel, sum);
        at += 4, panel += kStepBytes, ahead += ahead_step;
      } while (at != tap_bytes);
    }
    OCTAVO_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      static_cast<I32*>(m.sums)[patches[r].row * kPanelVectors + v] = sum[r][v];
    }
  }
  m.ahead = ahead;
  if constexpr (kRows > 1) {
    if (row < m.row_count) multiply_patches<kVectors, kRows - 1>(m, taps, row);
  }
}

template <int kVectors = kPanelVectors>
void multiply_taps(Multiplication& m, const Taps& taps) {
  if constexpr (kVectors > 1) {
    if (m.vectors < kVectors) return multiply_taps<kVectors - 1>(m, taps);
  }
  multiply_patches<kVectors>(m, taps);
}

}  // namespace
}  // namespace octavo

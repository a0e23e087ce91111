// Tiles of quads for a conv that is 3 taps wide and has only one or two vectors of outputs.
//
// An ordinary tile would load an input for every product or two. Here a tile is a run of positions
// along a line, and each input that is loaded meets all the taps that see it:
//
//     pixels      0   1   2   3   4
//     position 0  w0  w1  w2
//     position 1      w0  w1  w2
//     position 2          w0  w1  w2
#pragma once

#include "tiles.h"

namespace octavo {
namespace {

template <int kVectors, int kStride, int kRun>
[[gnu::noinline]] void slide_run(const Multiplication& m, const Lines& lines, Index first) {
  constexpr Index kStepBytes = kVectors * kVectorBytes;
  const Index pixel = m.row_stride, tap_steps = m.steps / (kSlidingTaps * lines.count);
  const Index tap_bytes = tap_steps * kStepBytes;
  const std::byte *line = m.rows + first * kStride * pixel, *panel = m.panel;
  I32 sum[kRun][kVectors];
  start_tile(m, sum);
  Index step = 0;
  for (Index left = m.steps / kSlidingTaps; left > 0; --left) {
    I32 w[kSlidingTaps][kVectors];
    OCTAVO_UNROLL
    for (int i = 0; i < kSlidingTaps * kVectors; ++i) {
      const int tap = i / kVectors, v = i % kVectors;
      w[tap][v] = in_order(load<I32>(panel + tap * tap_bytes + v * kVectorBytes));
    }
    const std::byte* from = line + 4 * step;
    OCTAVO_UNROLL
    for (int i = 0; i < (kRun - 1) * kStride + kSlidingTaps; ++i) {
      if (i > 0 && i % 3 == 0) from = stepped(from, 3 * pixel);
      const I32 x = broadcast(from + i % 3 * pixel);
      OCTAVO_UNROLL
      for (int tap = i % kStride; tap < kSlidingTaps; tap += kStride) {
        const int position = (i - tap) / kStride;
        if (tap > i || position >= kRun) continue;
        OCTAVO_UNROLL
        for (int v = 0; v < kVectors; ++v) add_dot4(sum[position][v], x, w[tap][v]);
      }
    }
    panel += kStepBytes;
    if (++step == tap_steps)
      step = 0, line += lines.stride, panel += (kSlidingTaps - 1) * tap_bytes;
  }
  store_tile(sum, static_cast<I32*>(m.sums) + first * kPanelVectors);
}

template <int kVectors, int kStride>
void slide(const Multiplication& m, const Lines& lines) {
  constexpr int kRun = kLongestRun / kVectors, kShort = (kRun + 1) / 2;
  Index first = 0;
  for (; m.row_count - first > kShort; first += kRun) {
    slide_run<kVectors, kStride, kRun>(m, lines, first);
  }
  if (first < m.row_count) slide_run<kVectors, kStride, kShort>(m, lines, first);
}

void multiply_sliding(const Multiplication& m, const Lines& lines) {
  const bool dense = lines.pixels_apart == 1;
  if (m.vectors == 1) return (dense ? slide<1, 1> : slide<1, 2>)(m, lines);
  (dense ? slide<2, 1> : slide<2, 2>)(m, lines);
}

}  // namespace
}  // namespace octavo

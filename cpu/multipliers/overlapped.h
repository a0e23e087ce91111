// Tiles of quads that are requantized while they are still in registers. After a shallow product,
// a trip through L1 costs as much as the epilogue itself.
//
// On AMD's cores, converting and packing use other units than the products do, but a processor
// looks only a few dozen instructions ahead. So these tiles have half the usual sums, and each is
// finished between the steps of the next. That takes 32 registers.
//
//     multipliers    | tile 0          | tile 1          | tile 2          |
//     the others                           | row 0 | 1 | 2 |   | row 0 | 1 | 2 |   ...
#pragma once

#include "requantizer.h"
#include "tiles.h"

namespace octavo {
namespace {

// Half a tile reads the weights twice as often, which only L1 keeps up with.
constexpr Index kDeepestOverlapped = 128;  // steps

// Writes a panel's rows from the top down, as many at a time as make one vector of bytes.
template <int kVectors, bool kResidual>
class RowWriter {
 public:
  static constexpr int kWidth = kVectors == 3 ? 4 : kVectors, kTogether = 4 / kWidth;

  // A full panel has no ragged end.
  OCTAVO_INLINE explicit RowWriter(const Destination& to)
      : to_(to),
        channels_(kVectors == kPanelVectors && kVectors > 2 ? kPanelWidth : to.channels),
        requantizer_(to) {}

  // `sum_at(row, vector)` gives float32(acc).
  OCTAVO_INLINE void write(auto sum_at) {
    constexpr Index kRowsAhead = 2 * kTileRows * (kVectors == 1 ? 2 : 1);
    const bool ragged = channels_ < kVectors * kLanes;
    I32 rounded[4] = {};
    OCTAVO_UNROLL
    for (int r = 0; r < kTogether; ++r) {
      OCTAVO_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        F32 y = requantizer_.scaled(sum_at(r, v), v);
        if constexpr (kResidual) {
          const Index count = ragged && v + 1 == kVectors ? channels_ - v * kLanes : kLanes;
          y = requantizer_.plus_residual(y, raised(to_.residual + v * kLanes, count));
        }
        rounded[r * kWidth + v] = round_to_int(y);
      }
      if constexpr (kResidual) {
        __builtin_prefetch(to_.residual + kRowsAhead * to_.residual_stride);
        to_.residual += to_.residual_stride;
      }
    }
    const U8 bytes = ordered(requantizer_.bytes(rounded));
    OCTAVO_UNROLL
    for (int r = 0; r < kTogether; ++r, to_.result += to_.result_stride) {
      const uint8_t* from = reinterpret_cast<const uint8_t*>(&bytes) + r * kWidth * kLanes;
      if (ragged) {
        copy_few<kWidth * kLanes / 2>(to_.result, from, channels_ & (kWidth * kLanes - 1));
      } else {
        __builtin_memcpy(to_.result, from, kVectors * kLanes);
      }
      __builtin_prefetch(to_.result + kRowsAhead * to_.result_stride, 1);
    }
  }

 private:
  Destination to_;
  Index channels_;
  Requantizer requantizer_;
};

// Returns the number of rows that it has finished.
template <int kVectors, bool kResidual>
[[gnu::noinline]] Index finish_tiles(Multiplication& m, const Destination& to) {
  using Writer = RowWriter<kVectors, kResidual>;
  constexpr int kRows = 12 / kVectors, kParts = kRows / Writer::kTogether;
  Writer writer(to);
  const Index stride = m.row_stride, steps = m.steps, rest = m.row_count % kRows;
  // A tile of one row, left to the caller, would be bound by its loads.
  const Index end = max(m.row_count - rest - (kVectors == 4 && rest == 1 ? kRows : 0), 0);
  const Index ahead_step = min(m.ahead_step * kRows / kTileRows, 64);
  const std::byte* ahead = m.ahead;
  F32 waiting[kRows][kVectors] = {};
  const auto write_part = [&](int part) OCTAVO_FLAT {
    writer.write([&](int r, int v)
                     OCTAVO_FLAT { return waiting[part * Writer::kTogether + r][v]; });
  };
  for (Index first = 0; first < end; first += kRows) {
    const std::byte *rows = m.rows + first * stride, *panel = m.panel;
    I32 sum[kRows][kVectors];
    start_tile(m, sum);
    OCTAVO_UNROLL
    for (int part = 0; part < kParts; ++part) {
      for (Index left = (steps + part) / kParts; left > 0; --left) {
        __builtin_prefetch(ahead, 0, 2);
        step_tile<Product::kQuad>(strided(rows, stride), panel, sum);
        rows += 4, panel += kVectors * kVectorBytes, ahead += ahead_step;
      }
      if (first > 0) write_part(part);
    }
    OCTAVO_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      waiting[i / kVectors][i % kVectors] = to_float(sum[i / kVectors][i % kVectors]);
    }
  }
  OCTAVO_UNROLL
  for (int part = 0; part < kParts && end > 0; ++part) write_part(part);
  m.ahead = ahead;
  return end;
}

template <int kVectors = kPanelVectors>
Index finish_overlapped(Multiplication& m, const Destination& to) {
  if constexpr (kVectors > 1) {
    if (m.vectors < kVectors) return finish_overlapped<kVectors - 1>(m, to);
  }
  return (to.residual ? finish_tiles<kVectors, true> : finish_tiles<kVectors, false>)(m, to);
}

}  // namespace
}  // namespace octavo

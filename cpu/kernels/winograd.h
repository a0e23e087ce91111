// Exact integer Winograd for 3x3 convolutions of stride 1: F(4x4, 3x3) needs a quarter of the
// multiplies, and F(2x2, 3x3) four ninths.
//
//     k * Y = A' [ (G g G') . (B' d B) ] A        k = 576 = 9 * 2^6 for F(4x4), 4 for F(2x2)
//
// G is scaled to integers (packing.cc), so both transformed operands fit int16: inputs stay within
// 25,500 and weights within 18,432. The 32-bit sums may wrap any number of times. 9 has an inverse
// modulo 2^32, so Y comes back exactly if it fits the 26 (or 30) bits left after the shift, which
// the packer proves from the weights.
//
// Where the image ends within a tile of F(4x4), that tile is short and leaves out some points.
// Three results do without the last point. One or two are F(2), whose points are among those of
// F(4), so the same weights serve. 14 x 14 takes 22 x 22 products and not 24 x 24.
#pragma once

#include "../multipliers/multiplier.h"
#include "epilogue.h"
#include "staging.h"

namespace octavo {
namespace {

// B' d, in place.
OCTAVO_INLINE void transform_input(I16 (&d)[4]) {
  const I16 d1 = d[1], d2 = d[2];
  d[0] -= d2;
  d[1] = d1 + d2;
  d[2] = d2 - d1;
  d[3] = d1 - d[3];
}

OCTAVO_INLINE void transform_input(I16 (&d)[6]) {
  const I16 even = d[4] - d[2], odd = d[3] - d[1];
  const I16 even4 = d[4] - (d[2] << 2), odd4 = d[3] - (d[1] << 2);
  d[0] = ((d[0] - d[2]) << 2) + even;
  d[5] = d[5] - d[3] - (odd << 2);
  d[1] = even4 + odd4;
  d[2] = even4 - odd4;
  d[3] = even + (odd + odd);
  d[4] = even - (odd + odd);
}

// For F(2) with the weights of F(4), whose rows 0, 1, 2 and 5 are 6, -8, -8 and 6 times its own.
OCTAVO_INLINE void transform_short_input(I16 (&d)[6]) {
  const I16 sum = d[1] + d[2], difference = d[1] - d[2];
  d[0] = (d[0] - d[2]) << 2;
  d[5] = d[3] - d[1];
  d[1] = sum - (sum << 2);
  d[2] = difference + difference + difference;
}

// A' m.
OCTAVO_INLINE void transform_output(const I32 (&m)[4], I32 (&y)[2]) {
  y[0] = m[0] + m[1] + m[2];
  y[1] = m[1] - m[2] - m[3];
}

OCTAVO_INLINE void transform_output(const I32 (&m)[6], I32 (&y)[4]) {
  const I32 sum1 = m[1] + m[2], difference1 = m[1] - m[2];
  const I32 sum2 = m[3] + m[4], difference2 = (m[3] - m[4]) << 1;
  y[0] = m[0] + sum1 + sum2;
  y[1] = difference1 + difference2;
  y[2] = sum1 + (sum2 << 2);
  y[3] = difference1 + ((difference2 + m[5]) << 2);
}

OCTAVO_INLINE void transform_short_output(const I32 (&m)[6], I32 (&y)[4]) {
  y[0] = m[0] + m[1] + m[2];
  y[1] = m[1] - m[2] + (m[5] << 2);
  y[2] = y[3] = I32{};
}

template <int kSide>
OCTAVO_INLINE void transform_input(I16 (&d)[kSide], Index results) {
  if constexpr (kSide == 6) {
    if (results <= 2) return transform_short_input(d);
  }
  transform_input(d);
}

template <int kTile>
OCTAVO_INLINE void transform_output(const I32 (&m)[kTile + 2], I32 (&y)[kTile], Index results) {
  if constexpr (kTile == 4) {
    if (results <= 2) return transform_short_output(m, y);
  }
  transform_output(m, y);
}

// The order of a block's tiles as rows to multiply, in which those that need a point lie together:
//
//     | short in height | whole | short in width | short in both |
template <int kTile>
class TileOrder {
 public:
  TileOrder(const WinogradArguments& a, Index first, Index count)
      : last_height_((a.height - 1) % kTile + 1), last_width_((a.width - 1) % kTile + 1) {
    const Index across = a.tiles.width.positions, down = a.tiles.height.positions;
    uint8_t kinds[kMostWinogradTiles];
    for (Index i = 0, column = first % across, row = first / across % down; i < count; ++i) {
      const bool low = row + 1 == down && last_height_ < kTile;
      const bool narrow = column + 1 == across && last_width_ < kTile;
      kinds[i] = narrow ? 2 + low : 1 - low;
      slots_[i] = ends_[kinds[i]]++;
      if (++column == across) column = 0, row = row + 1 == down ? 0 : row + 1;
    }
    for (int kind = 1; kind < 4; ++kind) ends_[kind] += ends_[kind - 1];
    for (Index i = 0; i < count; ++i) slots_[i] += kinds[i] ? ends_[kinds[i] - 1] : 0;
  }

  Index slot(Index tile) const { return slots_[tile]; }

  Share needing(Index i, Index j) const {
    const bool low = needs(last_height_, i), narrow = needs(last_width_, j);
    return {low ? 0 : ends_[0], ends_[!narrow ? 1 : low ? 3 : 2]};
  }

 private:
  static bool needs(Index results, Index point) {
    if (kTile == 4 && results <= 2) return point != 3 && point != 4;
    return results == kTile || point <= kTile;
  }

  Index last_height_, last_width_;  // in results
  Index ends_[4] = {};
  uint8_t slots_[kMostWinogradTiles];
};

template <int kTile>
OCTAVO_INLINE I32 unscale(I32 y) {
  constexpr int32_t kInverseOf9 = 954'437'177;
  return kTile == 4 ? (y * kInverseOf9) >> 6 : y >> 2;
}

// Writes transformed[point][slot][channel].
template <int kTile>
[[gnu::noinline]] void transform_inputs(const WinogradArguments& a, const Operands& operands,
                                        const TileOrder<kTile>& order, Index first, Index count,
                                        std::byte* scratch) {
  constexpr int kSide = kTile + 2;
  const Index channels = a.tiles.channels, row_bytes = a.row_bytes;
  const Index point_bytes = winograd_point_bytes(a);
  for (Index done = 0; done < count;) {
    const Box box = row_segment(a.tiles, first + done, count - done);
    const Patches<uint8_t> patches = stage(a.tiles, static_cast<const uint8_t*>(operands.x), box,
                                           zero_of<uint8_t>(operands), scratch);
    const Index height = a.height - box.row * kTile;
    for (Index column = 0; column < box.columns; ++column) {
      const Index width = a.width - (box.column + column) * kTile;
      std::byte* row = scratch + a.transformed_at + order.slot(done + column) * row_bytes;
      for (Index channel = 0; channel < channels; channel += 2 * kLanes) {
        I16 half[kSide][kSide], d[kSide];
        const uint8_t* from = patches.origin + column * patches.column_step + channel;
        OCTAVO_UNROLL
        for (int j = 0; j < kSide; ++j, from = stepped(from, patches.width_tap)) {
          OCTAVO_UNROLL
          for (int i = 0; i < kSide; ++i) d[i] = widen16(from + i * patches.height_tap);
          transform_input(d, height);
          OCTAVO_UNROLL
          for (int i = 0; i < kSide; ++i) half[i][j] = d[i];
        }
        std::byte* to = row + 2 * channel;
        OCTAVO_UNROLL
        for (int i = 0; i < kSide; ++i) {
          OCTAVO_UNROLL
          for (int j = 0; j < kSide; ++j) d[j] = half[i][j];
          transform_input(d, width);
          OCTAVO_UNROLL
          for (int j = 0; j < kSide; ++j, to = stepped(to, point_bytes)) store(to, d[j]);
        }
      }
    }
    done += box.columns;
  }
}

constexpr Index kSlotStride = kWinogradSumSpacing * kPanelVectors;

// From one tile's products[point][vector] to its sums[row][column][vector].
template <int kTile>
[[gnu::noinline]] void transform_outputs(const I32* products, Index height, Index width,
                                         Index vectors, const int32_t* offsets, I32* sums,
                                         Index row_stride) {
  constexpr int kSide = kTile + 2;
  for (Index v = 0; v < vectors; ++v) {
    const I32* from = products + v;
    I32 half[kSide][kTile], m[kSide], y[kTile];
    OCTAVO_UNROLL
    for (int i = 0; i < kSide; ++i) {
      OCTAVO_UNROLL
      for (int j = 0; j < kSide; ++j, from += kPanelVectors) {
        m[j] = *from;
        __builtin_prefetch(from + kSlotStride);
      }
      transform_output<kTile>(m, half[i], width);
    }
    const I32 offset = load<I32>(offsets + v * kLanes);
    OCTAVO_UNROLL
    for (int j = 0; j < kTile; ++j) {
      OCTAVO_UNROLL
      for (int i = 0; i < kSide; ++i) m[i] = half[i][j];
      transform_output<kTile>(m, y, height);
      OCTAVO_UNROLL
      for (int i = 0; i < kTile; ++i) {
        sums[i * row_stride + j * kPanelVectors + v] = unscale<kTile>(y[i]) + offset;
      }
    }
  }
}

template <int kTile>
void convolve_tiles(const WinogradArguments& a, const Operands& operands, Index job,
                    Worker& worker) {
  constexpr int kSide = kTile + 2, kPoints = kSide * kSide;
  const Index block = job / a.blocking.slices, first = block * a.blocking.rows;
  const Index count =
      min(a.blocking.rows, position_rows(a.tiles) * a.tiles.width.positions - first);
  const TileOrder<kTile> order(a, first, count);
  if (worker.staged != block) {
    transform_inputs<kTile>(a, operands, order, first, count, worker.scratch);
    worker.staged = block;
  }

  I32* const products = reinterpret_cast<I32*>(worker.scratch + a.products_at);
  I32* const sums = reinterpret_cast<I32*>(worker.scratch + a.sums_at);
  const Index bytes = channel_bytes(Product::kWinograd, a.steps);
  const int32_t* offsets = table_row<int32_t>(operands.table, a.outputs, Row::kOffset);
  const I32 zeros[kPanelVectors] = {};
  Multiplication m{};
  m.row_stride = a.row_bytes;
  m.steps = a.steps;
  m.start = zeros;

  const Share panels =
      share(ceil_div(a.outputs, kPanelWidth), a.blocking.slices, job % a.blocking.slices);
  for (Index panel = panels.first; panel < panels.end; ++panel) {
    const Index channel = panel * kPanelWidth, width = min(kPanelWidth, a.outputs - channel);
    const Index vectors = ceil_div(width, kLanes), point_bytes = vectors * kLanes * bytes;
    m.vectors = vectors;
    for (Index point = 0; point < kPoints; ++point) {
      const Share slots = order.needing(point / kSide, point % kSide);
      m.row_count = slots.end - slots.first;
      if (m.row_count == 0) continue;
      m.rows = worker.scratch + a.transformed_at + point * winograd_point_bytes(a) +
               slots.first * a.row_bytes;
      m.ahead_step = prefetch_step(*a.multiplier, vectors * kLanes, m.row_count);
      m.panel = a.weights + channel * kPoints * bytes + point * point_bytes;
      m.ahead = m.panel + max(point_bytes, 4096);
      m.sums = products + slots.first * kSlotStride + point * kPanelVectors;
      a.multiplier->multiply(m);
    }
    for (Index done = 0; done < count;) {
      const Box box = row_segment(a.tiles, first + done, min(count - done, kFinishedTiles));
      const Index top = box.row * kTile, left = box.column * kTile;
      for (Index i = 0; i < box.columns; ++i) {
        transform_outputs<kTile>(products + order.slot(done + i) * kSlotStride, a.height - top,
                                 a.width - left - i * kTile, vectors, offsets + channel,
                                 sums + i * kTile * kPanelVectors,
                                 box.columns * kTile * kPanelVectors);
      }
      const Index rows = min(kTile, a.height - top);
      const Index pixels = min(box.columns * kTile, a.width - left);
      const auto block_at = [&](Index row, Index positions) OCTAVO_FLAT {
        const Index pixel = (box.plane * a.height + top + row) * a.width + left;
        return Block{pixel * a.outputs + channel, positions, width, a.outputs, channel};
      };
      for (Index i = 0; i < rows; ++i) {
        finish_sums(a.epilogue, operands, block_at(i, pixels),
                    sums + i * box.columns * kTile * kPanelVectors, kPanelVectors);
        if (pixels < a.width) activate(a.epilogue, operands, block_at(i, pixels));
      }
      if (pixels == a.width) activate(a.epilogue, operands, block_at(0, rows * pixels));
      done += box.columns;
    }
  }
}

void winograd(const WinogradArguments& a, const Operands& operands, Index job, Worker& worker) {
  (a.tile == 4 ? convolve_tiles<4> : convolve_tiles<2>)(a, operands, job, worker);
}

}  // namespace
}  // namespace octavo

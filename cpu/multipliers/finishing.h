// Whole tiles of quads that are requantized straight from their registers, in as few instructions
// as can be: Intel's cores convert and pack on the two ports that also multiply.
#pragma once

#include "requantizer.h"
#include "tiles.h"

namespace octavo {
namespace {

// Returns the number of rows that it has finished. The requantizer stays in memory, and the ending
// has no branch, or gcc would spill the sums.
template <bool kResidual, bool kOnlySaturates, int kRows = kTileRows>
[[gnu::noinline]] Index finish_whole_tiles(Multiplication& m, const Destination& to,
                                           const Requantizer& requantizer, Index first = 0) {
  constexpr Index kRowsAhead = 2 * kTileRows;
  const std::byte* ahead = m.ahead;
  const uint8_t* residual = kResidual ? to.residual + first * to.residual_stride : nullptr;
  uint8_t* result = to.result + first * to.result_stride;
  for (; takes_tile(kRows, m.row_count - first); first += kRows) {
    I32 sum[kRows][kPanelVectors];
    start_tile(m, sum);
    add_steps<Product::kQuad>(m, m.rows + first * m.row_stride, sum, ahead);
    const Index residual_stride = to.residual_stride, result_stride = to.result_stride;
    OCTAVO_UNROLL
    for (int r = 0; r < kRows; ++r, result += result_stride) {
      I32 rounded[kPanelVectors];
      OCTAVO_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        F32 y = requantizer.scaled(to_float(in_order(sum[r][v])), v);
        if constexpr (kResidual) y = requantizer.plus_residual(y, raised(residual + v * kLanes));
        rounded[v] = round_to_int(y);
      }
      store(result,
            ordered(kOnlySaturates ? narrow_unordered(rounded) : requantizer.clamped(rounded)));
      __builtin_prefetch(result + kRowsAhead * result_stride, 1);
      if constexpr (kResidual) {
        __builtin_prefetch(residual + kRowsAhead * residual_stride);
        residual += residual_stride;
      }
    }
  }
  m.ahead = ahead;
  if constexpr (kRows == kTileRows) {
    return finish_whole_tiles<kResidual, kOnlySaturates, kRows - 1>(m, to, requantizer, first);
  }
  return first;
}

// For a full panel.
Index finish_whole(Multiplication& m, const Destination& to) {
  const Requantizer requantizer(to);
  const auto finish = [&]<bool kResidual> {
    return requantizer.only_saturates ? finish_whole_tiles<kResidual, true>(m, to, requantizer)
                                      : finish_whole_tiles<kResidual, false>(m, to, requantizer);
  };
  return to.residual ? finish.template operator()<true>() : finish.template operator()<false>();
}

}  // namespace
}  // namespace octavo

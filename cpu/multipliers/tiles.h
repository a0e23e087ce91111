// The register tiles under conv, dense and Winograd: rows of input times one panel of weights.
//
//                        panel: kVectors x kLanes output channels
//                       +--------+--------+
//      4 bytes a step   |  w[0]  |  w[1]  |    loaded once a step
//     +------------+    +--------+--------+
//     | broadcast  | -> |  sum   |  sum   |
//     |    ...     |    |  ...   |  ...   |    up to kTileRows rows, all in registers
//     +------------+    +--------+--------+
#pragma once

#include <type_traits>

#include "multiplier.h"

namespace octavo {
namespace {

OCTAVO_INLINE I32 broadcast(const std::byte* from) { return splat<I32>(load<int32_t>(from)); }

OCTAVO_INLINE I32 start_of(const Multiplication& m, Index vector) {
  return load<I32>(static_cast<const int32_t*>(m.start) + vector * kLanes);
}

template <Product kProduct>
OCTAVO_INLINE I32 load_weights(const std::byte* from) {
  if constexpr (kProduct == Product::kWide) {
    return as<I32>(widen16(reinterpret_cast<const int8_t*>(from)));
  }
  return load<I32>(from);
}

template <class Sum, int kRows, int kVectors>
OCTAVO_INLINE void start_tile(const Multiplication& m, Sum (&sum)[kRows][kVectors]) {
  OCTAVO_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    sum[i / kVectors][i % kVectors] = as<Sum>(start_of(m, i % kVectors));
  }
}

template <class Sum, int kRows, int kVectors>
OCTAVO_INLINE void load_tile(const I32* sums, Sum (&sum)[kRows][kVectors]) {
  OCTAVO_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    sum[i / kVectors][i % kVectors] = as<Sum>(sums[i / kVectors * kPanelVectors + i % kVectors]);
  }
}

OCTAVO_INLINE auto strided(const std::byte* rows, Index stride) {
  return [=](int r) OCTAVO_FLAT { return rows + r * stride; };
}

// `input_of(r)` says where row r has this step's 4 bytes.
template <Product kProduct, class Sum, int kRows, int kVectors>
OCTAVO_INLINE void step_tile(auto input_of, const std::byte* panel, Sum (&sum)[kRows][kVectors]) {
  I32 w[kVectors];
  OCTAVO_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    w[v] = load_weights<kProduct>(panel + v * kLanes * channel_bytes(kProduct, 1));
#if OCTAVO_VNNI && OCTAVO_VECTOR_BYTES == 64
    if constexpr (kProduct == Product::kQuad)
      w[v] = in_order(w[v]);  // or gcc loads it for each row
#endif
  }
  OCTAVO_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const I32 x = broadcast(input_of(r));
    OCTAVO_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kProduct == Product::kFloat) {
        sum[r][v] = fma(as<F32>(x), as<F32>(w[v]), sum[r][v]);
      } else if constexpr (kProduct == Product::kQuad) {
        add_dot4(sum[r][v], x, w[v]);
      } else {
        add_dot2(sum[r][v], x, w[v]);
      }
    }
  }
}

template <Product kProduct, class Sum, int kRows, int kVectors>
OCTAVO_INLINE void add_steps(const Multiplication& m, const std::byte* rows,
                             Sum (&sum)[kRows][kVectors], const std::byte*& ahead) {
  // Transformed weights are large, and often meet so few rows that a line a step would fall behind.
  constexpr Index kLinesAhead = kProduct == Product::kWinograd && kVectors * kLanes > 16 ? 2 : 1;
  const Index stride = m.row_stride, ahead_step = min(m.ahead_step, 64 * kLinesAhead);
  const std::byte* panel = m.panel;
  const std::byte* const end = rows + 4 * m.steps;
  [[maybe_unused]] const std::byte* next_rows = rows + kRows * stride;
  do {
    for (Index line = 0; line < kLinesAhead; ++line) __builtin_prefetch(ahead + 64 * line, 0, 2);
    ahead += ahead_step;
    if constexpr (kProduct == Product::kWinograd) {  // whose rows are read once, from L2
      __builtin_prefetch(next_rows);
      next_rows += 4 * kRows;
    }
    step_tile<kProduct>(strided(rows, stride), panel, sum);
    panel += kVectors * kLanes * channel_bytes(kProduct, 1);
    rows += 4;
  } while (rows != end);
}

template <class Sum, int kRows, int kVectors>
OCTAVO_INLINE void store_tile(const Sum (&sum)[kRows][kVectors], I32* sums,
                              Index stride = kPanelVectors) {
  OCTAVO_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i / kVectors * stride + i % kVectors] = as<I32>(sum[i / kVectors][i % kVectors]);
  }
}

template <int kRows, int kVectors>  // chains.h
OCTAVO_INLINE void chained_tile(const Multiplication&, const std::byte* rows, I32* sums,
                                const std::byte*& ahead);

// Rows are cut into as few tiles as can be, and evenly, since a short tile is bound by its loads.
constexpr bool takes_tile(Index rows, Index left) {
  return left > (rows - 1) * ceil_div(left, kTileRows);
}

// Tiles of kRows, then shorter ones.
template <Product kProduct, int kVectors, int kRows = kTileRows>
[[gnu::noinline]] void multiply_rows(Multiplication& m, Index row = 0) {
  constexpr Index kSumStride =
      (kProduct == Product::kWinograd ? kWinogradSumSpacing : 1) * kPanelVectors;
  const std::byte* ahead = m.ahead;
  for (; takes_tile(kRows, m.row_count - row); row += kRows) {
    const std::byte* rows = m.rows + row * m.row_stride;
    I32* sums = static_cast<I32*>(m.sums) + row * kSumStride;
    if constexpr (kProduct == Product::kChain) {
      chained_tile<kRows, kVectors>(m, rows, sums, ahead);
    } else {
      std::conditional_t<kProduct == Product::kFloat, F32, I32> sum[kRows][kVectors];
      kProduct == Product::kFloat&& m.resumes ? load_tile(sums, sum) : start_tile(m, sum);
      add_steps<kProduct>(m, rows, sum, ahead);
      store_tile(sum, sums, kSumStride);
    }
  }
  m.ahead = ahead;
  if constexpr (kRows > 1) {
    if (row < m.row_count) multiply_rows<kProduct, kVectors, kRows - 1>(m, row);
  }
}

template <Product kProduct, int kVectors = kPanelVectors>
void multiply(Multiplication& m) {
  if constexpr (kVectors > 1) {
    if (m.vectors < kVectors) return multiply<kProduct, kVectors - 1>(m);
  }
  multiply_rows<kProduct, kVectors>(m);
}

template <Product kProduct>
constexpr Multiplier tiled(double cycles) {
  return {kProduct, multiply<kProduct>, cycles};
}

}  // namespace
}  // namespace octavo

// Equations 12 and 13 of docs/arithmetic.md: a range for a row, and the row in bytes.
#pragma once

#include <utility>

#include "../kernels/elementary.h"
#include "../kernels/epilogue.h"
#include "arguments.h"

namespace octavo {
namespace {

constexpr auto kGreater = [](auto a, auto b) OCTAVO_FLAT { return a > b ? a : b; };

template <int kHalf = kLanes / 2, class V>
OCTAVO_INLINE auto greatest_lane(V v) {
  const auto partners = [&]<int... kLane>(std::integer_sequence<int, kLane...>)
                            OCTAVO_FLAT { return V{v[kLane ^ kHalf]...}; };
  const V both = kGreater(v, partners(std::make_integer_sequence<int, kLanes>()));
  if constexpr (kHalf > 1) return greatest_lane<kHalf / 2>(both);
  return both[0];
}

// The extremes of some floats and 0. As a signed integer the highest float is the greatest, and as
// an unsigned one the lowest is. A NaN beats them, so it needs no test of its own.
struct Extremes {
  I32 high{};
  math::Bits low = math::Bits{} + 0x80000000u;

  OCTAVO_INLINE void add(F32 x) {
    high = kGreater(high, as<I32>(x));
    low = kGreater(low, as<math::Bits>(x));
  }

  OCTAVO_INLINE Range range() const {
    const float lowest = as<float>(greatest_lane(low));
    const float width = as<float>(greatest_lane(high)) - lowest;
    if (!(width < __builtin_inff())) return {__builtin_nanf(""), 0};
    const float scale = kGreater(width / 255, 1e-30f);
    return {scale, (-lowest * (1 / scale) + 0x1p23f) - 0x1p23f};
  }
};

// Calls `visit(first, count)` for each vector of a row. Only the last has fewer than kLanes.
OCTAVO_INLINE void each_vector(Index length, auto visit) {
  Index i = 0;
  for (; i + kLanes <= length; i += kLanes) visit(i, kLanes);
  if (i < length) visit(i, length - i);
}

OCTAVO_INLINE Range measure_row(const float* x, Index length) {
  Extremes extremes;
  each_vector(length, [&](Index i, Index count)
                          OCTAVO_FLAT { extremes.add(load_words<F32>(x + i, count)); });
  return extremes.range();
}

// A NaN converts to an integer that saturates to 0.
OCTAVO_INLINE void quantize_row(const float* x, Index length, Range range, uint8_t* y) {
  const F32 inverse = splat<F32>(1 / range.scale);
  const I16 zero = splat<I16>(static_cast<int16_t>(round_to_int(splat<F32>(range.zero))[0]));
  const auto bytes_at = [&](Index first, Index left) OCTAVO_FLAT {
    I32 steps[4] = {};
    OCTAVO_UNROLL
    for (Index v = 0; v < 4; ++v) {
      if (const Index count = min(left - v * kLanes, kLanes); count > 0) {
        steps[v] = round_to_int(load_words<F32>(x + first + v * kLanes, count) * inverse);
      }
    }
    return narrow(steps, zero);
  };
  Index i = 0;
  for (; i + kVectorBytes <= length; i += kVectorBytes) store(y + i, bytes_at(i, kVectorBytes));
  if (i < length) store_part(y + i, bytes_at(i, length - i), length - i);
}

// Leaves a row in `to` as it is to be quantized.
inline Range prepare_row(const RowArguments& a, const Operands& operands, const float* x,
                         float* to) {
  if (a.maps) {
    a.elements->apply(a.function, x, to, a.columns);
    x = to;
  }
  const float* gain = static_cast<const float*>(operands.extra[kRowGain]);
  const float* bias = static_cast<const float*>(operands.extra[kRowBias]);
  if (!gain) return measure_row(x, a.columns);
  Extremes extremes;
  each_vector(a.columns, [&](Index i, Index count) OCTAVO_FLAT {
    const auto at = [&](const float* row) OCTAVO_FLAT { return load_words<F32>(row + i, count); };
    const F32 y = fma(at(x), at(gain), at(bias));
    store(to + i, y);
    extremes.add(y);
  });
  return extremes.range();
}

inline void rows(const RowArguments& a, const Operands& operands, Index job, Worker& worker) {
  constexpr Index kTogether = 4;  // rows, whose divisions then overlap
  const float* const x = static_cast<const float*>(operands.x);
  uint8_t* const y = static_cast<uint8_t*>(operands.y);
  Range* const ranges = static_cast<Range*>(operands.extra[kRanges]);
  const Index first = job / a.pieces * a.job_rows, end = min(first + a.job_rows, a.rows);
  const Index begin = a.columns * (job % a.pieces) / a.pieces;
  const Index length = a.columns * (job % a.pieces + 1) / a.pieces - begin;
  float* const prepared =
      a.maps || operands.extra[kRowGain] ? reinterpret_cast<float*>(worker.scratch) : nullptr;
  const Index together = prepared || a.columns > 1024 ? 1 : kTogether;
  for (Index top = first; top < end; top += together) {
    const Index bottom = min(top + together, end);
    for (Index row = top; a.measures && row < bottom; ++row) {
      ranges[row] = prepare_row(a, operands, x + row * a.columns, prepared);
    }
    for (Index row = top; y && row < bottom; ++row) {
      const Index at = row * a.columns + begin;
      quantize_row(prepared ? prepared : x + at, length, ranges[row], y + at);
    }
  }
}

}  // namespace
}  // namespace octavo

// Kernels that slide a window over each channel apart: depthwise convolution and pooling.
#pragma once

#include <initializer_list>

#include "epilogue.h"
#include "staging.h"

namespace octavo {
namespace {

constexpr Index kStripWidth = kStripVectors * kLanes;

OCTAVO_INLINE F32 load_reals(const float* from) { return load<F32>(from); }
OCTAVO_INLINE F32 load_reals(const uint8_t* from) { return to_float(widen32(from)); }

// Has `fill(patch, row, channel, sums)` compute one vector of channels along one row of the box,
// into every kStripVectors-th of `sums`, and finishes those strip by strip.
template <class T>
OCTAVO_INLINE void sum_and_finish(const WindowArguments& a, const Operands& operands,
                                  const Box& box, Share channels, const Patches<T>& patches,
                                  Worker& worker, auto fill) {
  const Geometry& g = a.geometry;
  F32* const sums = reinterpret_cast<F32*>(worker.scratch + a.sums_at);
  // Whole rows follow each other in the result, so a box of them is finished in one go.
  const Index together = box.columns == g.width.positions ? box.rows : 1;
  for (Index top = 0; top < box.rows; top += together) {
    const Index first = (first_position(g, box) + top * g.width.positions) * g.channels;
    for (Index strip = channels.first; strip < channels.end; strip += kStripWidth) {
      const Index width = min(kStripWidth, g.channels - strip);
      for (Index row = top; row < top + together; ++row) {
        for (Index v = 0; v * kLanes < width; ++v) {
          const Index channel = strip + v * kLanes;
          fill(patches.origin + row * patches.row_step + channel, row, channel,
               sums + (row - top) * box.columns * kStripVectors + v);
        }
      }
      const bool alike = a.epilogue.table_channels == 1;
      const Block result{first + strip, together * box.columns, width,
                         g.channels,    alike ? 0 : strip,      alike};
      finish_sums(a.epilogue, operands, result, sums, kStripVectors);
    }
  }
}

// Depthwise sums are taken in float32, which holds them exactly (the planner checks that they stay
// under 2^24). x86 has as many float multipliers as integer ones or more, and no bytes need
// interleaving.

template <class T>
OCTAVO_INLINE F32 add_product(F32 x, F32 weight, F32 sum) {
  return sizeof(T) == 1 ? multiply_add(x, weight, sum) : fma(x, weight, sum);
}

constexpr int kRunLength = 7;  // enough independent sums to hide the latency of an fma

// Neighbouring positions share taps, so each input is loaded and converted once for a whole run.
template <int kSize, int kStride, class T>
OCTAVO_INLINE void depthwise_run(const Geometry& g, const Patches<T>& patches, const T* patch,
                                 const F32* weights, F32 start, F32* sums) {
  F32 sum[kRunLength];
  OCTAVO_UNROLL
  for (F32& each : sum) each = start;
  const Index step = patches.width_tap;
  each_tap_row(g, patches, [&](Index offset) OCTAVO_FLAT {
    const T* from = patch + offset;
    OCTAVO_UNROLL
    for (int i = 0; i < (kRunLength - 1) * kStride + kSize; ++i, from += step) {
      const F32 x = load_reals(from);
      OCTAVO_UNROLL
      for (int tap = i % kStride; tap < kSize; tap += kStride) {
        const int position = (i - tap) / kStride;
        if (tap <= i && position < kRunLength) {
          sum[position] = add_product<T>(x, weights[tap], sum[position]);
        }
      }
    }
    weights += kSize;
  });
  OCTAVO_UNROLL
  for (int i = 0; i < kRunLength; ++i) sums[i * kStripVectors] = sum[i];
}

// Any window. The positions share only their weights.
template <int kLength, class T>
OCTAVO_INLINE void any_depthwise_run(const Geometry& g, const Patches<T>& patches, const T* patch,
                                     const F32* weights, F32 start, F32* sums) {
  F32 sum[kLength];
  OCTAVO_UNROLL
  for (F32& each : sum) each = start;
  each_tap(g, patches, [&](Index offset) OCTAVO_FLAT {
    const F32 weight = *weights++;
    OCTAVO_UNROLL
    for (int i = 0; i < kLength; ++i) {
      sum[i] = add_product<T>(load_reals(patch + offset + i * patches.column_step), weight, sum[i]);
    }
  });
  OCTAVO_UNROLL
  for (int i = 0; i < kLength; ++i) sums[i * kStripVectors] = sum[i];
}

// kSize 0 takes any window.
template <class T, int kSize, int kStride, int kLength = kRunLength>
[[gnu::noinline]] void depthwise_box(const WindowArguments& a, const Operands& operands,
                                     const Box box, Share channels, Worker& worker) {
  const Geometry g = a.geometry;
  const Patches<T> patches =
      stage(g, static_cast<const T*>(operands.x), box, zero_of<T>(operands), worker.scratch);
  const int32_t* offsets = table_row<int32_t>(operands.table, g.channels, Row::kOffset);
  const auto fill = [&](const T* patch, Index, Index channel, F32* sums) OCTAVO_FLAT {
    const F32* weights = reinterpret_cast<const F32*>(a.weights + channel * taps(g));
    const F32 start = to_float(load<I32>(offsets + channel));
    for (Index next = 0; next < box.columns; next += kLength) {
      const Index column = min(next, box.columns - kLength);  // the last run may overlap
      const T* const from = patch + column * patches.column_step;
      F32* const to = sums + column * kStripVectors;
      if constexpr (kSize != 0) {
        depthwise_run<kSize, kStride>(g, patches, from, weights, start, to);
      } else {
        any_depthwise_run<kLength>(g, patches, from, weights, start, to);
      }
    }
  };
  sum_and_finish(a, operands, box, channels, patches, worker, fill);
}

template <class T>
void depthwise_of(const WindowArguments& a, const Operands& operands, Index job, Worker& worker) {
  const Box box = job_box(a, job);
  const Axis& width = a.geometry.width;
  const auto is = [&](Index size, Index stride) {
    return width.size == size && width.stride == stride && width.dilation == 1;
  };
  const auto kernel = box.columns < kRunLength ? depthwise_box<T, 0, 0, 1>
                      : is(3, 1)               ? depthwise_box<T, 3, 1>
                      : is(3, 2)               ? depthwise_box<T, 3, 2>
                      : is(5, 1)               ? depthwise_box<T, 5, 1>
                      : is(5, 2)               ? depthwise_box<T, 5, 2>
                      : is(7, 1)               ? depthwise_box<T, 7, 1>
                                               : depthwise_box<T, 0, 0>;
  kernel(a, operands, box, job_channels(a, job), worker);
  activate_box(a, operands, job);
}

// kSize 0 takes any window.
template <class T, class V, int kSize>
[[gnu::noinline]] void max_pool_box(const WindowArguments& a, const Operands& operands,
                                    const Box box, Worker& worker) {
  constexpr Index kCount = kVectorBytes / sizeof(T);
  constexpr T kLowest = sizeof(T) == 1 ? 0 : -__builtin_inff();
  const Geometry g = a.geometry;
  const Patches<T> patches = stage(g, static_cast<const T*>(operands.x), box, kLowest,
                                   worker.scratch, 0, 1, round_up(g.channels, kCount) - g.channels);
  const auto largest = [&](const T* patch) OCTAVO_FLAT {
    V best = splat<V>(kLowest);
    const auto take = [&](Index offset) OCTAVO_FLAT {
      const V x = load<V>(patch + offset);
      best = x > best ? x : best;
      if constexpr (sizeof(T) > 1) best = x != x ? x : best;
    };
    if constexpr (kSize == 0) {
      each_tap(g, patches, take);
    } else {
      OCTAVO_UNROLL
      for (int i = 0; i < kSize * kSize; ++i) {
        take(i / kSize * patches.height_tap + i % kSize * patches.width_tap);
      }
    }
    return best;
  };
  const Index pitch = g.channels + a.epilogue.gap;
  for (Index row = 0; row < box.rows; ++row) {
    const Index first = first_position(g, box) + row * g.width.positions;
    T* to = static_cast<T*>(operands.y) + first * pitch;
    const T* patch = patches.origin + row * patches.row_step;
    for (Index column = 0; column < box.columns; ++column) {
      for (Index channel = 0; channel < g.channels; channel += kCount) {
        const V best = largest(patch + channel);
        const Index count = g.channels - channel;
        count >= kCount ? store(to + channel, best)
                        : store_part(to + channel, as<U8>(best), count * Index{sizeof(T)});
      }
      to += pitch;
      patch += patches.column_step;
    }
  }
}

template <class T, class V>
void max_pool_of(const WindowArguments& a, const Operands& operands, Index job, Worker& worker) {
  const Geometry& g = a.geometry;
  const Index size = g.depth.size == 1 && g.height.size == g.width.size ? g.width.size : 0;
  const auto kernel = size == 2   ? max_pool_box<T, V, 2>
                      : size == 3 ? max_pool_box<T, V, 3>
                                  : max_pool_box<T, V, 0>;
  // Staging costs as much as pooling, so the columns that need none are taken apart.
  Box box = job_box(a, job);
  const Axis& width = g.width;
  const Index end = box.column + box.columns;
  const Index inside = (width.before + width.extent - span(width, 1)) / width.stride + 1;
  for (const Index stop : {ceil_div(width.before, width.stride), inside, end}) {
    box.columns = min(stop, end) - box.column;
    if (box.columns <= 0) continue;
    kernel(a, operands, box, worker);
    box.column += box.columns;
  }
  activate_box(a, operands, job);
}

// How many taps of a position lie in the input, or in the padded input.
OCTAVO_INLINE Index counted_taps(const Axis& axis, Index position, bool count_padding) {
  const Index start = position * axis.stride - axis.before;
  const Index low = count_padding ? -axis.before : 0;
  const Index high = axis.extent + (count_padding ? axis.after : 0);
  if (start >= low && start + span(axis, 1) <= high) return axis.size;
  const auto below = [&](Index bound) {
    return min(ceil_div(max(bound - start, 0), axis.dilation), axis.size);
  };
  return below(high) - below(low);
}

template <class T>
void average_pool_of(const WindowArguments& a, const Operands& operands, Index job,
                     Worker& worker) {
  const Geometry g = a.geometry;
  const Box box = job_box(a, job);
  const T zero = zero_of<T>(operands);
  const Patches<T> patches = stage(g, static_cast<const T*>(operands.x), box, zero, worker.scratch,
                                   0, 1, round_up(g.channels, kLanes) - g.channels);
  const Index planes = counted_taps(g.depth, box.plane % g.depth.positions, a.count_padding);
  const auto total = [&](const T* patch) {
    if constexpr (sizeof(T) == 1) {
      I32 sum = splat<I32>(static_cast<int32_t>(-taps(g) * zero));
      each_tap(g, patches, [&](Index offset) { sum += widen32(patch + offset); });
      return to_float(sum);
    } else {
      F32 sum{};  // row by row, which keeps the rounding error of a large window small
      each_tap_row(g, patches, [&](Index offset) {
        F32 row{};
        for (Index w = 0; w < g.width.size; ++w)
          row += load<F32>(patch + offset + w * patches.width_tap);
        sum += row;
      });
      return sum;
    }
  };
  const auto fill = [&](const T* patch, Index row, Index, F32* sums) {
    const Index rows = planes * counted_taps(g.height, box.row + row, a.count_padding);
    for (Index column = 0; column < box.columns; ++column) {
      const Index count = rows * counted_taps(g.width, box.column + column, a.count_padding);
      sums[column * kStripVectors] =
          total(patch + column * patches.column_step) / static_cast<float>(max(count, 1));
    }
  };
  sum_and_finish(a, operands, box, job_channels(a, job), patches, worker, fill);
  activate_box(a, operands, job);
}

OCTAVO_INLINE bool is_float(const WindowArguments& a) {
  return a.epilogue.x_type == Type::kFloat32;
}

void depthwise(const WindowArguments& a, const Operands& operands, Index job, Worker& worker) {
  (is_float(a) ? depthwise_of<float> : depthwise_of<uint8_t>)(a, operands, job, worker);
}

void max_pool(const WindowArguments& a, const Operands& operands, Index job, Worker& worker) {
  (is_float(a) ? max_pool_of<float, F32> : max_pool_of<uint8_t, U8>)(a, operands, job, worker);
}

void average_pool(const WindowArguments& a, const Operands& operands, Index job, Worker& worker) {
  (is_float(a) ? average_pool_of<float> : average_pool_of<uint8_t>)(a, operands, job, worker);
}

}  // namespace
}  // namespace octavo

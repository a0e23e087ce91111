// Steps that slide a window, and how they are blocked for the caches.
#include <algorithm>
#include <utility>

#include "blocking.h"
#include "checks.h"
#include "steps.h"
#include "tiers.h"

namespace octavo {
namespace {

// Budgets that suit the smallest caches in use: 32 KB of L1 and 512 KB of L2.
constexpr Index kL1Budget = 24 << 10, kL2Budget = 192 << 10;

Index input_size(const Geometry& g) {
  return product({g.batch, g.depth.extent, g.height.extent, g.width.extent, g.channels});
}

Index positions(const Geometry& g) {
  return product({g.batch, g.depth.positions, g.height.positions, g.width.positions});
}

// Staging pads whatever a window reads outside the input, so any geometry of sane size is safe.
void check(const Request& request, const Geometry& g) {
  require(request.x_type != Type::kInt32, "a window slides over uint8 or float32");
  for (const Axis& axis : {g.depth, g.height, g.width}) {
    require(std::min({axis.extent, axis.size, axis.stride, axis.dilation, axis.positions}) > 0 &&
                std::min(axis.before, axis.after) >= 0,
            "a window has a size that is not positive");
    require(std::max({axis.extent, axis.size, axis.stride, axis.dilation, axis.positions,
                      axis.before, axis.after}) <= INT32_MAX,
            "a window is too large");
  }
  const auto reach = [](const Axis& axis) { return span(axis, axis.positions); };
  product({reach(g.depth), reach(g.height), reach(g.width), g.channels});
}

Step window_step(const Request& request, const Geometry& g, Index outputs) {
  check(request, g);
  const Index results = product({positions(g), outputs});
  return steps::dense(request, input_size(g), request.places.second.is_given() ? results : 0,
                      results);
}

using steps::reserve;

// With many threads, weights come from a shared cache or from memory at about this rate.
constexpr double kFetchedInACycle = 5;
constexpr Index kFewestRows = 4;

// For one row and one panel.
double row_cycles(const Multiplier& by, Index steps, Index outputs, const Tier& tier) {
  const double quads = steps * step_depth(by.product) / 4.0;
  return ceil_div(outputs, tier.lanes) * (quads * by.cycles + by.fixed_cycles);
}

// Whether each thread has so few rows that even shares matter more than whole tiles.
bool is_crowded(const Request& request, Index rows, const Multiplier& by) {
  return request.threads > 2 && rows < 4 * by.tile_rows * request.threads;
}

Reading reading_for(const Geometry& g, const PackedWeights& weights, const Multiplier& by) {
  if (is_pointwise(g.depth) && is_pointwise(g.height) && is_pointwise(g.width)) {
    const bool whole_steps =
        row_bytes(by.product, weights.steps) == weights.inputs * size_of(weights.x_type);
    return whole_steps && by.product != Product::kWide ? Reading::kPixels : Reading::kGathered;
  }
  if (!is_pointwise(g.depth) || !weights.zeros.empty() || weights.inputs % 4) {
    return Reading::kGathered;
  }
  const Axis& width = g.width;
  const bool narrow = weights.outputs / weights.groups <= kMostSlidingVectors * weights.tier->lanes;
  if (by.multiply_sliding && narrow && width.size == kSlidingTaps && width.stride <= 2 &&
      width.dilation == 1 && width.positions >= kLongestRun) {
    return Reading::kSliding;
  }
  // Each tap has a cost of its own, and gathered rows can be finished in registers.
  constexpr Index kFewestChannels = 64;
  const bool by_taps = taps(g) > 1 && taps(g) <= kMostTaps && weights.inputs >= kFewestChannels;
  return by.multiply_taps && by_taps ? Reading::kTaps : Reading::kGathered;
}

void plan_direct(Step& step, const Request& request, Geometry g, const Epilogue& epilogue,
                 const std::shared_ptr<const PackedWeights>& weights) {
  const Tier& tier = *request.tier;
  const Index count = positions(g), outputs = weights->outputs / weights->groups;
  const Multiplier& by = multiplier(tier, weights->product);
  const Index row_bytes = octavo::row_bytes(by.product, weights->steps),
              element = size_of(request.x_type);
  const bool pointwise = is_pointwise(g.depth) && is_pointwise(g.height) && is_pointwise(g.width);
  if (pointwise) {
    constexpr Axis kUnit{1, 1, 1, 1, 0, 0, 1};
    g = {1, g.channels, kUnit, kUnit, {count, 1, 1, 1, 0, 0, count}};
  }
  ConvArguments a{};
  a.geometry = g;
  a.epilogue = epilogue;
  a.multiplier = &by;
  a.groups = weights->groups;
  a.group_outputs = outputs;
  a.steps = weights->steps;
  a.weights = weights->bytes.data();
  a.weight_zeros = weights->zeros.empty() ? nullptr : weights->zeros.data();
  a.reading = reading_for(g, *weights, by);
  const bool gathers = a.reading == Reading::kGathered;
  a.row_bytes = gathers ? round_up(row_bytes, 32) + 4 * tier.lanes : g.channels * element;

  // Weights that stay in L2 can be read again and again, so a block is kept small enough for L1.
  // Larger ones are read once for each block, which is then as large as L2 allows.
  const bool resident = weights->bytes.size() / a.groups <= kL2Budget;
  const Index row_traffic = row_bytes + outputs * size_of(request.y_type);
  step.cycles = 0.05 * count * weights->outputs * (row_bytes + 8);
  const Index panels = ceil_div(outputs, tier.panel_width);
  const double panel_bytes = 1.0 * weights->bytes.size() / a.groups / panels;
  Work work{.rows = count,
            .panels = panels,
            .groups = a.groups,
            .most_rows = max((resident ? kL1Budget : kL2Budget) / row_traffic, chunk_rows(by)),
            .fewest_rows = kFewestRows,
            .grain = is_crowded(request, count, by) ? by.fewest_rows : by.tile_rows,
            .gather_row = (gathers ? row_bytes : weights->inputs * element / 2) / 16.0,
            .multiply_row = row_cycles(by, weights->steps, min(outputs, tier.panel_width), tier),
            .fetch_panel = resident ? 0 : panel_bytes / kFetchedInACycle};
  if (a.reading == Reading::kTaps) work.most_rows = resident ? 2 * chunk_rows(by) : kMostPatches;
  if (a.reading == Reading::kSliding) {
    work.grain = min(g.width.positions, kMostSlid);
    work.most_rows = 8 * kMostSlid;
  } else if (epilogue.tables.per_channel && count * panels >= kTransposedRows * request.threads) {
    work.most_rows = max(work.most_rows, 3 * kTransposedRows);  // whole tiles as well
    work.grain = kTransposedRows;
  }
  if (const Index fitting = max(8 * kL2Budget / row_bytes, 1); gathers) {
    work.most_rows = min(work.most_rows, fitting);
    if (fitting < work.grain) work.grain = 1;
  }
  a.blocking = blocking(work, request.threads, steps::parts(request, step.cycles));

  Index waiting_rows = chunk_rows(by) + by.tile_rows;
  if (gathers) {
    reserve(step, staged_elements(g, 1, min(a.blocking.rows, g.width.positions)) * element);
    a.patches_at = reserve(step, product({min(a.blocking.rows, count), a.row_bytes}));
  } else if (a.reading == Reading::kTaps) {
    require(a.blocking.rows <= kMostPatches, "a block has too many patches");
    reserve(step, taps(g) * sizeof(Index) + weights->inputs);
    a.patches_at = reserve(step, a.blocking.rows * sizeof(Patch));
    waiting_rows = a.blocking.rows;
  } else if (a.reading == Reading::kSliding) {
    waiting_rows = kMostSlid;
    reserve(step, staged_elements(g, 1, kMostSlid + kLongestRun));
  }
  a.sums_at = reserve(step, waiting_rows * tier.panel_width * 4);
  step.jobs = a.blocking.row_blocks * a.groups * a.blocking.slices;
  steps::bind(step, tier.conv, a, weights);
}

// 30 tiles pay for streaming the weights, and still lie in L2. Where no L2 holds the weights, a
// block is as tall as a panel is wide, which is the least traffic if both come from further away.
Index block_tiles(const PackedWeights& weights) {
  constexpr Index kUsual = 30, kLargestL2 = 2 << 20;
  if (weights.bytes.size() <= kLargestL2) return kUsual;
  return std::clamp(round_up(weights.tier->panel_width, kTileRows), kUsual, kMostWinogradTiles);
}

void plan_winograd(Step& step, const Request& request, const Geometry& g, const Epilogue& epilogue,
                   const std::shared_ptr<const PackedWeights>& weights) {
  const Tier& tier = *request.tier;
  const Index tile = weights->tile, points = (tile + 2) * (tile + 2);
  WinogradArguments a{};
  a.tiles = g;
  require(is_pointwise(g.depth), "Winograd takes two spatial axes");
  for (Axis* axis : {&a.tiles.height, &a.tiles.width}) {
    require(axis->size == 3 && axis->stride == 1 && axis->dilation == 1,
            "Winograd takes a plain 3x3");
    axis->size = tile + 2;
    axis->stride = tile;
    axis->positions = ceil_div(axis->positions, tile);
  }
  a.epilogue = epilogue;
  a.multiplier = &multiplier(tier, Product::kWinograd);
  a.tile = tile;
  a.height = g.height.positions;
  a.width = g.width.positions;
  a.outputs = weights->outputs;
  a.steps = weights->steps;
  a.weights = weights->bytes.data();
  a.row_bytes = round_up(2 * g.channels, 4 * tier.lanes);
  const Index count = positions(a.tiles);
  step.cycles = 0.12 * count * points * a.steps * a.outputs;
  const Index most_tiles = block_tiles(*weights);
  const Index panels = ceil_div(a.outputs, tier.panel_width);
  const Work work{
      .rows = count,
      .panels = panels,
      .groups = 1,
      .most_rows = most_tiles,
      .fewest_rows = kFewestRows,
      .grain = count <= 2 * most_tiles || is_crowded(request, count, *a.multiplier) ? 1 : kTileRows,
      .gather_row = 2.0 * points * g.channels / tier.lanes,
      .multiply_row =
          points * row_cycles(*a.multiplier, a.steps, min(a.outputs, tier.panel_width), tier),
      .fetch_panel = weights->bytes.size() / kFetchedInACycle / panels};
  a.blocking = blocking(work, request.threads, steps::parts(request, step.cycles));

  const Index rows = a.blocking.rows, sum_bytes = 4 * tier.panel_width;
  reserve(step, staged_elements(a.tiles, 1, min(rows, a.tiles.width.positions)));
  a.transformed_at = reserve(step, points * winograd_point_bytes(a));
  a.products_at = reserve(step, rows * kWinogradSumSpacing * sum_bytes);
  a.sums_at = reserve(step, kFinishedTiles * tile * tile * sum_bytes);
  step.jobs = a.blocking.row_blocks * a.blocking.slices;
  steps::bind(step, tier.winograd, a, weights);
}

// Boxes whose input stays in cache while it is read once for each tap and strip. Where they are too
// few, threads also share out the kernel's `strips` of channels.
WindowArguments plan_boxes(Step& step, const Request& request, const Geometry& g,
                           const Epilogue& epilogue, Index strips,
                           Index input_budget = kL2Budget / 4) {
  constexpr Index kMostPositions = 128;
  const Index element = size_of(request.x_type), planes = g.batch * g.depth.positions;
  step.cycles = 0.08 * positions(g) * round_up(g.channels, request.tier->lanes) * (taps(g) + 2);
  const Index parts = steps::parts(request, step.cycles);
  const auto evenly = [](Index count, Index most) {
    return ceil_div(count, ceil_div(count, most));
  };
  WindowArguments a{};
  a.geometry = g;
  a.epilogue = epilogue;
  a.box_columns = evenly(g.width.positions, kMostPositions);
  // Each box stages the rows around it again, so boxes of under four rows are a last resort.
  const auto rows_for = [&](Index jobs) {
    return ceil_div(g.height.positions, ceil_div(jobs, planes));
  };
  Index rows = max(rows_for(parts), min(4, rows_for(ceil_div(request.threads, strips))));
  rows = min(rows, 4 * kMostPositions / a.box_columns);
  while (rows > 1 && staged_elements(g, rows, a.box_columns) * element > input_budget) --rows;
  do {  // and thinner still, while the threads would be idle for over a quarter of the step
    a.box_rows = evenly(g.height.positions, rows--);
    const Index boxes = planes * ceil_div(g.height.positions, a.box_rows) *
                        ceil_div(g.width.positions, a.box_columns);
    a.slices = min(strips, ceil_div(min(parts, 2 * request.threads), boxes));
    step.jobs = boxes * a.slices;
  } while (rows > 0 && step.jobs > request.threads &&
           4 * step.jobs < 3 * round_up(step.jobs, request.threads));
  reserve(step, staged_elements(g, a.box_rows, a.box_columns) * element);
  a.sums_at = reserve(step, a.box_rows * a.box_columns * kStripVectors * request.tier->lanes * 4);
  return a;
}

Index whole_strips(const Request& request, const Geometry& g) {
  return max(g.channels / (kStripVectors * request.tier->lanes), 1);
}

bool suits_quads(const Geometry& g, const Epilogue& epilogue) {
  return epilogue.tame && !epilogue.residual && is_pointwise(g.depth) &&
         g.height.size == g.width.size && g.width.stride <= 2 && g.width.dilation == 1;
}

void plan_depthwise(Step& step, const Request& request, const Geometry& g, const Epilogue& epilogue,
                    const std::shared_ptr<const PackedWeights>& weights) {
  const bool quads = weights->quads.data() && suits_quads(g, epilogue);
  WindowArguments a = plan_boxes(step, request, g, epilogue, whole_strips(request, g),
                                 quads ? kL2Budget : kL2Budget / 4);
  a.weights = reinterpret_cast<const float*>((quads ? weights->quads : weights->bytes).data());
  if (!quads) return steps::bind(step, request.tier->depthwise, a, weights);
  step.scratch_bytes = scratch_part(g.width.extent * g.channels);
  steps::bind(step, multiplier(*request.tier, Product::kQuad).depthwise, a, weights);
}

}  // namespace

Step conv_step(const Request& request, const Geometry& g,
               std::shared_ptr<const PackedWeights> weights) {
  Step step = window_step(request, g, weights->outputs);
  require(weights->tier == request.tier && weights->x_type == request.x_type,
          "the weights were packed for another tier or type");
  require(weights->inputs * weights->groups == g.channels && weights->taps == taps(g) &&
              weights->outputs == request.table_channels,
          "the weights do not suit the input, the window or the table");
  const double largest_sum = 255.0 * 255.0 * weights->inputs * weights->taps;
  Epilogue epilogue = steps::epilogue(request, request.places.second.is_given(), largest_sum);
  steps::deliver(step, epilogue, request, positions(g), weights->outputs);
  if (weights->form == PackedWeights::Form::kDirect) {
    plan_direct(step, request, g, epilogue, weights);
  } else if (weights->form == PackedWeights::Form::kWinograd) {
    plan_winograd(step, request, g, epilogue, weights);
  } else {
    plan_depthwise(step, request, g, epilogue, weights);
  }
  return step;
}

Step max_pool_step(const Request& request, const Geometry& g) {
  Step step = window_step(request, g, g.channels);
  require(request.x_type == request.y_type, "max pooling keeps the type");
  Epilogue epilogue{};
  epilogue.x_type = request.x_type;
  steps::deliver(step, epilogue, request, positions(g), g.channels);
  steps::bind(step, request.tier->max_pool, plan_boxes(step, request, g, epilogue, 1));
  return step;
}

Step average_pool_step(const Request& request, const Geometry& g, bool count_padding) {
  Step step = window_step(request, g, g.channels);
  require(request.y_type != Type::kInt32, "an average is uint8 or float32");
  require(request.table_channels == 1 || request.table_channels == g.channels,
          "the table does not suit the channels");
  Epilogue epilogue = steps::epilogue(request, false, 255);
  steps::deliver(step, epilogue, request, positions(g), g.channels);
  WindowArguments a = plan_boxes(step, request, g, epilogue, whole_strips(request, g));
  a.count_padding = count_padding;
  steps::bind(step, request.tier->average_pool, a);
  return step;
}

}  // namespace octavo

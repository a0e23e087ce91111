// How a conv that multiplies by panels reads its input, and is blocked for the caches.
#pragma once

#include "checks.h"
#include "steps.h"

namespace octavo {

inline Index positions(const Geometry& g) {
  return product({g.batch, g.depth.positions, g.height.positions, g.width.positions});
}

// Each completes a step whose operands have been checked.
void plan_direct(Step&, const Request&, Geometry, const Epilogue&,
                 const std::shared_ptr<const PackedWeights>&);
void plan_winograd(Step&, const Request&, const Geometry&, const Epilogue&,
                   const std::shared_ptr<const PackedWeights>&);

}  // namespace octavo

// The multipliers of x86's dot products, on vectors of 256 or 512 bits.
#include OCTAVO_LANES
//
#include "depthwise.h"
#include "ranged.h"
#include "taps.h"
#include "tiles.h"
#if OCTAVO_VECTOR_BYTES == 64
#include "finishing.h"
#include "overlapped.h"
#include "sliding.h"
#endif

namespace octavo {
namespace {

constexpr Multipliers dot_products(double cycles,
                                   Index (*finish)(Multiplication&, const Destination&)) {
  return {.exact_quads = true,
          .all = {{.product = Product::kQuad,
                   .multiply = multiply<Product::kQuad>,
                   .cycles = cycles,
                   .multiply_and_finish = finish,
                   .multiply_ranged = multiply_ranged,
                   .multiply_taps = multiply_taps,
#if OCTAVO_VECTOR_BYTES == 64
                   .multiply_sliding = multiply_sliding,
#endif
                   .depthwise = depthwise},
                  tiled<Product::kWinograd>(2 * cycles)}};
}

#if OCTAVO_VECTOR_BYTES == 64
// A narrow panel leaves registers to spare, so its tiles overlap on any processor.
template <bool kSpareUnits>
Index multiply_and_finish(Multiplication& m, const Destination& to) {
  const bool shallow = m.steps <= kDeepestOverlapped;
  if (m.vectors < kPanelVectors) return shallow ? finish_overlapped(m, to) : 0;
  if (to.channels < kPanelWidth) return 0;
  return kSpareUnits && shallow ? finish_overlapped(m, to) : finish_whole(m, to);
}
#endif

}  // namespace

extern const Multipliers OCTAVO_MULTIPLIERS;

#if OCTAVO_VECTOR_BYTES == 64
// Zen 4 multiplies one vector in a cycle, and Zen 5 two.
extern const Multipliers multipliers_zen;
constinit const Multipliers multipliers_zen = dot_products(0.75, multiply_and_finish<true>);
constinit const Multipliers OCTAVO_MULTIPLIERS = dot_products(0.5, multiply_and_finish<false>);
#else
constinit const Multipliers OCTAVO_MULTIPLIERS = dot_products(0.5, nullptr);
#endif

}  // namespace octavo

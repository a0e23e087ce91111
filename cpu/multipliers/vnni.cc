// The multipliers of x86's dot products, on vectors of 256 or 512 bits.
#include OCTAVO_LANES
//
#include "depthwise.h"
#include "ranged.h"
#include "tiles.h"
#if OCTAVO_VECTOR_BYTES == 64
#include "finishing.h"
#endif

namespace octavo {

extern const Multipliers OCTAVO_MULTIPLIERS;

constinit const Multipliers OCTAVO_MULTIPLIERS = {
    .exact_quads = true,
    .all = {{.product = Product::kQuad,
             .multiply = multiply<Product::kQuad>,
             .cycles = 0.75,
#if OCTAVO_VECTOR_BYTES == 64
             .multiply_and_finish = multiply_and_finish,
#endif
             .multiply_ranged = multiply_ranged,
             .depthwise = depthwise},
            tiled<Product::kWinograd>(1.5)},
};

}  // namespace octavo

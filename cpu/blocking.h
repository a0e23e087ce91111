// Cuts a product of rows by panels into jobs that keep all threads busy for equally long.
#pragma once

#include "arguments.h"

namespace octavo {

// Budgets that suit the smallest caches in use: 32 KB of L1 and 512 KB of L2.
constexpr Index kL1Budget = 24 << 10, kL2Budget = 192 << 10;

struct Work {
  Index rows, panels, groups;
  Index most_rows;    // in a block, for the caches' sake
  Index fewest_rows;  // that multiply at full speed
  Index grain;        // a block's rows are a multiple of it
  // Cycles of one core.
  double gather_row;    // once for each thread that takes part in the row's block
  double multiply_row;  // by one panel
  double fetch_panel;   // once for each block
};

// `parts` is about how many jobs the work is worth.
Blocking blocking(const Work&, Index threads, Index parts);

}  // namespace octavo

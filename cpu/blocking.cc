#include "blocking.h"

#include <cmath>

namespace octavo {
namespace {

Blocking even_blocks(const Work& work, Index most_rows) {
  const Index rows = round_up(ceil_div(work.rows, ceil_div(work.rows, most_rows)), work.grain);
  return {rows, ceil_div(work.rows, rows), 1};
}

Index jobs(const Work& work, const Blocking& b) { return b.row_blocks * work.groups * b.slices; }

// When the last thread ends. Threads never run quite alike, so the others wait for part of a job.
double cycles(const Work& work, const Blocking& b, Index threads) {
  constexpr double kHandOver = 300, kWaitedFor = 0.25;
  const Index rounds = ceil_div(jobs(work, b), threads), rows = min(b.rows, work.rows);
  const double panel = std::hypot(rows * work.multiply_row, work.fetch_panel);
  const double job = ceil_div(work.panels, b.slices) * panel + kHandOver;
  return (rounds + kWaitedFor) * job + ceil_div(rounds, b.slices) * rows * work.gather_row;
}

}  // namespace

Blocking blocking(const Work& work, Index threads, Index parts) {
  Blocking best = even_blocks(work, work.most_rows);
  if (parts == 1) return best;
  double least = cycles(work, best, threads);
  for (Index rows = best.rows; rows >= max(work.fewest_rows, work.grain);
       rows -= max(work.grain, rows / 8)) {
    Blocking b = even_blocks(work, rows);
    if (jobs(work, b) > 2 * parts) break;
    for (Index each = work.panels; each > 0; each = each * 2 / 3) {
      b.slices = ceil_div(work.panels, each);
      if (jobs(work, b) > 2 * parts) break;
      if (const double time = cycles(work, b, threads); time < least) best = b, least = time;
    }
  }
  return best;
}

}  // namespace octavo

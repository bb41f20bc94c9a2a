// The gradient of listed entries. Any tile may list any entry, so each adds its part with atomics.
#pragma once

#include "attention/compressed/hopper/scratch.cuh"
#include "common/sm90/scatter_add.cuh"

namespace c128::attention::grad_listed {

using namespace scatter;
using Map = RowMap<64, 1>;
struct Arguments {
  Map right[kTerms];  // q and grad_out
  Map factors;
  Tiles tiles;
  Geometry geometry;
  Scratch scratch;
  Sums sums;
};

struct Shared {
  Stages<1, kTerms * 2 * Map::kBytes> right;
  Stages<2, kTerms * Map::kBytes> factors;
  alignas(16) Rows rows;
  decltype(right)::Ring right_ring;
  decltype(factors)::Ring factor_ring;
};

// A block for each tile and kWidth channels. Its first warp also issues the loads.
template <class Action>
__global__ void __launch_bounds__(kWarpgroup) kernel(const __grid_constant__ Arguments a) {
  constexpr int kSlices = kChannels / kWidth;
  const int kept = blockIdx.x / kSlices, first_chunk = blockIdx.x % kSlices * 2;
  const Tile tile = a.tiles.all[a.tiles.begin + kept];
  const int blocks = ceil_div(tile.keys.entry_count, kKeys);
  if (blocks == 0) return;

  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.right_ring.init(1, 1), shared.factor_ring.init(1, 4);
  fence_async();
  __syncthreads();

  const bool loads = warp_in_block() == 0;
  const auto right = [&](int term) { return shared.right[0] + term * 2 * Map::kBytes; };
  const auto factor = [&](int step, int term) { return shared.factors[step] + term * Map::kBytes; };
  const auto load_factors = [&](int step) {
    Barrier& done = shared.factor_ring.expect(step);
    for (int term = 0; term < kTerms; ++term) {
      const int line = a.scratch.factor_line(kept, term, true) + step * kKeys;
      a.factors.load<Use::kShared>(factor(step, term), done, line, 0,
                                   tile.keys.entry_count - step * kKeys);
    }
  };
  if (loads) {
    Barrier& done = shared.right_ring.expect(0);
    for (int term = 0; term < kTerms; ++term) {
      for (int i = 0; i < 2; ++i) {
        a.scratch.load_right(right(term) + i * Map::kBytes, done, a.right[term], tile, kept, term,
                             first_chunk + i);
      }
    }
    load_factors(0);
  }

  for (int step = 0; step < blocks; ++step) {
    if (loads && step + 1 < blocks) load_factors(step + 1);
    const int place = step * kKeys + 16 * warp_in_group() + lane();
    const int entry = lane() < 16 ? tile.listed(place, a.geometry) : -1;
    Part part{};
    shared.right_ring.wait_full(0);
    shared.factor_ring.wait_full(step);
    wgmma_begin(part.values);
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
#pragma unroll
      for (int k = 0; k < kTileRows / 16; ++k) {
        wgmma<Element, kWidth>(part.values, AlongSum(factor(step, term), 0),
                               AcrossSum(right(term), Map::kBytes), k, true);
      }
    }
    wgmma_commit();
    wgmma_wait(part.values);
    shared.factor_ring.empty(step).arrive();
    part.row = tile.listed_row(place, entry, a.geometry);
    Action::apply(a.sums, shared.rows, part);
  }
  wait_for_stores();
}

}  // namespace c128::attention::grad_listed

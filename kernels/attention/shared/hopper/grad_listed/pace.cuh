// Keeps the blocks in step, where a sequence's gradient is too large for L2.
//
// Lists are in order, so each tile sweeps its sequence's rows. Blocks that start their tiles
// together add to the same rows at about the same time, and each row is fetched once for them all.
// Left alone they drift apart. No result depends on this, and every wait has a time limit.
#pragma once

#include "attention/shared/hopper/params.cuh"

namespace c128::attention::pace {

// Waiting costs 5% while the gradient fits in L2. With a quarter of this patience, the blocks still
// drift apart.
constexpr int kLeastRows = (24 << 20) / (kKeyChannels * sizeof(float));
constexpr int kStragglers = 4;      // blocks that are not waited for
constexpr int kClocksPerKey = 128;  // two thirds of what a key takes

// One warp calls this before each of the block's tiles. It waits until a whole wave has started.
__device__ inline void start(const Tile& tile, const Params& p) {
  int* started = &p.tiles.progress->started;
  const uint32_t earlier = lane() == 0 ? atomicAdd(started, 1) : 0;
  if (tile.entries_of(tile.token(0, p.geometry), p.geometry) < kLeastRows) return;

  const int wave_end = (uniform(earlier) / gridDim.x + 1) * gridDim.x;
  const int enough = min(wave_end, p.tiles.count()) - kStragglers;
  const uint32_t begin = clock(), patience = kClocksPerKey * tile.keys.entry_count;
  while (uniform(*static_cast<volatile int*>(started) < enough &&
                 uint32_t(clock()) - begin < patience)) {
    __nanosleep(200);
  }
}

}  // namespace c128::attention::pace

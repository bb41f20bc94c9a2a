// Keeps the blocks in step, where a sequence's gradient is too large for L2.
//
// Lists are in order, so each tile sweeps its sequence's rows. Blocks that start their tiles
// together add to the same rows at about the same time, and each row is fetched once for them all.
// Left alone they drift apart. No result depends on this, and every wait has a time limit.
#pragma once

#include "attention/shared/hopper/params.cuh"

namespace c128::attention::grad_listed {

class Pace {
 public:
  // One warp calls this before each of the block's tiles. `started` counts the launch's tiles that
  // have been started or skipped.
  __device__ void start(const Tile& tile, const Params& p, int* started) {
    const int blocks = gridDim.x, rounds = unsigned(tile.number - p.tiles.begin) / blocks + 1;
    if (elect_one()) atomicAdd(started, rounds - rounds_);
    rounds_ = rounds;
    if (tile.entries_of(tile.token(0, p.geometry), p.geometry) < kLeastRows) return;

    const int enough = min(rounds * blocks, p.tiles.end - p.tiles.begin) - kStragglers;
    const uint32_t begin = clock(), patience = kClocksPerKey * tile.keys.entry_count;
    while (uniform(*static_cast<volatile int*>(started) < enough &&
                   uint32_t(clock()) - begin < patience)) {
      __nanosleep(200);
    }
  }

 private:
  // Waiting costs 5% while the gradient fits in L2. With a quarter of this patience,
  // the blocks still drift apart.
  static constexpr int kLeastRows = (24 << 20) / (kKeyChannels * sizeof(float));
  static constexpr int kStragglers = 4;      // blocks that are not waited for
  static constexpr int kClocksPerKey = 128;  // two thirds of what a key takes

  int rounds_ = 0;
};

}  // namespace c128::attention::grad_listed

// The tile scheduler of a persistent block: one warp fetches the block's tiles ahead of the others.
#pragma once

#include "attention/shared/hopper/tile.cuh"

namespace c128::attention {

// A queue of the block's tiles. SMs differ in their share of the memory's bandwidth, so a block
// takes a tile when it needs one. Dealing them round-robin is up to 5% slower.
template <class Work = Tile>
class TileScheduler {
 public:
  __device__ void init(int readers) { ring_.init(1, readers); }

  // Queues planned tiles until none is left, and calls prepare(tile) for each. A tile of
  // kLongEntries leaves time to fetch the next, and taking that one any earlier costs 2%.
  template <int kLongEntries = 0, class Prepare>
  __device__ void schedule(const Tiles& tiles, Prepare prepare) {
    uint32_t step = 0;
    for (int turn = blockIdx.x; turn < tiles.count(); turn = next_turn(turn, tiles)) {
      const Tile& tile = tile_of(turn, tiles);
      if (tile.rows == 0) continue;
      load_bytes(shared_address(&at(step)), ring_.expect(step), &tile, sizeof(Tile));
      prepare(tile);
      ++step;
      const int most_queued = tile.keys.entry_count >= kLongEntries ? 2 : 3;
      if (kOnDemand) ring_.wait_empty(step + kDepth - most_queued);
    }
    close(step);
  }

  // Queues the tile that fill(tile) writes.
  template <class Fill>
  __device__ void push(uint32_t step, Fill fill) {
    ring_.wait_empty(step);
    fill(at(step));
    __syncwarp();
    ring_.full(step).arrive();
  }

  __device__ void close(uint32_t step) {
    push(step, [](Tile& tile) { tile.rows = 0; });
  }

  // Calls visit(tile, step) for each of the block's tiles. Every warp but the scheduler's does so.
  template <class Visit>
  __device__ void for_each(Visit visit) {
    for (uint32_t step = 0; peek(step).rows > 0; ++step) {
      visit(at(step), step);
      ring_.empty(step).arrive();
    }
  }

  // Waits for a tile. The one after the last has no rows.
  __device__ const Work& peek(uint32_t step) {
    ring_.wait_full(step);
    return at(step);
  }

 private:
  static constexpr int kDepth = 4, kDeferred = 1024;
  static constexpr bool kOnDemand = kChannels >= 512;  // narrower tiles are done too soon for that

  // Each turn is followed by one increment, so the last of them wraps the counter to 0.
  __device__ static int next_turn(int turn, const Tiles& tiles) {
    if (!kOnDemand) return turn + gridDim.x;
    const uint32_t taken = lane() == 0 ? atomicInc(&tiles.progress->taken, tiles.count() - 1) : 0;
    return gridDim.x + uniform(taken);
  }

  // The first tiles see the fewest keys, so they come last, where they even out the blocks' ends.
  __device__ static const Tile& tile_of(int turn, const Tiles& tiles) {
    const int ahead = tiles.begin + kDeferred + turn;
    return tiles.all[ahead < tiles.end ? ahead : tiles.end - 1 - turn];
  }

  __device__ Work& at(uint32_t step) { return tiles_[step % kDepth]; }

  Work tiles_[kDepth];
  Ring<kDepth, sizeof(Work)> ring_;
};

template <int kWidth = kChannels>
__device__ void prefetch_rows(const Element* matrix, const Tile& tile) {
  if (tile.rows > 0 && elect_one()) {
    prefetch_bytes(matrix + int64_t(tile.row) * kWidth, tile.rows * kWidth * sizeof(Element));
  }
}

}  // namespace c128::attention

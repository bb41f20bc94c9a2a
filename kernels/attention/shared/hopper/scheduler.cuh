// The tile scheduler of a persistent block: one warp fetches the block's tiles ahead of the others.
#pragma once

#include "attention/shared/hopper/tile.cuh"

namespace c128::attention {

// A queue of the block's tiles. Neighbouring tiles cost about the same, so assigning them
// round-robin balances the blocks.
template <class Work = Tile>
class TileScheduler {
 public:
  __device__ void init(int readers) { ring_.init(1, readers); }

  // Queues this block's share of the planned tiles, and calls prepare(tile) for each.
  template <class Prepare>
  __device__ void schedule(const Tiles& tiles, Prepare prepare) {
    uint32_t step = 0;
    for (int index = tiles.begin + blockIdx.x; index < tiles.end; index += gridDim.x) {
      if (tiles.all[index].rows == 0) continue;
      load_bytes(shared_address(&at(step)), ring_.expect(step), tiles.all + index, sizeof(Tile));
      prepare(tiles.all[index]);
      ++step;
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
  static constexpr int kDepth = 4;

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

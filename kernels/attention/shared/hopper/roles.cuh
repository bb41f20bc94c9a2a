// The block that the forward and the gradient of q share: one on each SM, until the tiles end.
//
//   dealer    a warp that fetches the block's tiles ahead of the others
//   loader    a warp that streams a tile's rows, then its key blocks, through one ring; the spare
//             warps join it where keys must be gathered
//   scorer    a warpgroup that holds q in registers, and turns a key block into weights
//   mixers    two warpgroups, each adding weights · keys into half of the result's channels
//
// The backward adds a keeper, a warp that stores what the keys' gradient needs.
//
// The result's accumulators fill half of the SM's registers, so there is room for one tile only.
// The roles overlap tiles instead: the scorer starts the next while the mixers write this one.
#pragma once

#include "attention/shared/hopper/mix.cuh"

namespace c128::attention {

constexpr int kThreads = 4 * kWarpgroup;
constexpr int kScorerWarps = 4;
constexpr int kRingBytes = 192 * 1024;  // what is left beside the weights and the parked q

// The block's tiles. Neighbours cost about the same, so dealing them in turn balances the blocks.
template <class Work = Tile>
class Deck {
 public:
  __device__ void init(int readers) { ring_.init(1, readers); }

  // Deals tiles that are planned.
  template <class Prepare>
  __device__ void deal(const Tiles& tiles, Prepare prepare) {
    uint32_t step = 0;
    for (int index = tiles.begin + blockIdx.x; index < tiles.end; index += gridDim.x) {
      if (tiles.all[index].rows == 0) continue;
      load_bytes(shared_address(&at(step)), ring_.expect(step), tiles.all + index, sizeof(Tile));
      prepare(tiles.all[index]);
      ++step;
    }
    close(step);
  }

  // Deals the tile that fill(tile) writes.
  template <class Fill>
  __device__ void put(uint32_t step, Fill fill) {
    ring_.wait_empty(step);
    fill(at(step));
    __syncwarp();
    ring_.full(step).arrive();
  }

  __device__ void close(uint32_t step) {
    put(step, [](Tile& tile) { tile.rows = 0; });
  }

  // Calls visit(tile, step).
  template <class Visit>
  __device__ void for_each(Visit visit) {
    for (uint32_t step = 0; peek(step).rows > 0; ++step) {
      visit(at(step), step);
      ring_.empty(step).arrive();
    }
  }

  // After the last tile comes one without rows.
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

__device__ inline void prefetch_rows(const Element* matrix, const Tile& tile) {
  if (tile.rows > 0 && elect_one()) {
    prefetch_bytes(matrix + int64_t(tile.row) * kChannels, tile.rows * kChannels * sizeof(Element));
  }
}

// `Pass` has the roles as methods, and the `Shared` memory and `Arguments` that they work on.
template <class Pass>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(const __grid_constant__ typename Pass::Arguments a) {
  auto& shared = shared_memory<typename Pass::Shared>();
  if (threadIdx.x == 0) shared.init();
  if constexpr (requires { &Pass::begin; }) Pass::begin(a);
  fence_async();
  __syncthreads();

  // The budgets add up to the SM's registers. A mixer's wgmma needs 154.
  Pass pass{a, a.problem, shared};
  const int warp = warp_in_block();
  if (warp < kMixerWarps) {
    grow_registers<160>();
    shared.deck.for_each([&](const auto& tile, uint32_t step) { pass.mix(tile, step, Mix(warp)); });
  } else if (warp < kMixerWarps + kScorerWarps) {
    grow_registers<168>();
    const WeightWriter writer;
    shared.deck.for_each([&](const auto& tile, uint32_t step) { pass.score(tile, step, writer); });
    wait_for_stores();
  } else {
    shrink_registers<24>();
    const int role = warp - kMixerWarps - kScorerWarps, loader = Pass::kLoaders > 1 ? role : 0;
    if (role < Pass::kLoaders) {
      shared.deck.for_each([&](const auto& tile, uint32_t step) { pass.load(tile, step, loader); });
    } else if (role == Pass::kLoaders) {
      pass.deal();
    } else if (role == Pass::kLoaders + 1) {
      if constexpr (requires { &Pass::keep; }) {
        shared.deck.for_each([&](const Tile& tile, uint32_t) { pass.keep(tile); });
      }
    }
  }
}

}  // namespace c128::attention

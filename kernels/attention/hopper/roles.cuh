// The block that the forward and the gradient of q share: one on each SM, for as long as tiles last.
//
//   dealer    a warp that fetches the block's tiles ahead of the others
//   loader    a warp that streams a tile's rows, then its key blocks, through one ring
//   scorer    a warpgroup that holds q in registers, and turns a key block into weights
//   mixers    two warpgroups, each adding weights · keys into half of the result's channels
//
// The result's accumulators fill half of the SM's registers, so there is room for one tile only.
// The roles overlap tiles instead: the scorer starts the next while the mixers write this one.
#pragma once

#include "attention/hopper/query.cuh"

namespace c128::attention {

constexpr int kThreads = 4 * kWarpgroup;
constexpr int kMixerWarps = 8, kScorerWarps = 4;
constexpr int kRingBytes = 192 * 1024;  // what is left beside the weights and the parked q

// The block's tiles. Neighbours cost about the same, so dealing them in turn balances the blocks.
class Deck {
 public:
  __device__ void init(int readers) { ring_.init(1, readers); }

  template <class Prepare>
  __device__ void deal(const Tiles& tiles, Prepare prepare) {
    uint32_t step = 0;
    for (int index = tiles.begin + blockIdx.x; index < tiles.end; index += gridDim.x) {
      if (tiles.all[index].rows == 0) continue;
      load_bytes(shared_address(&at(step)), ring_.expect(step), tiles.all + index, sizeof(Tile));
      prepare(tiles.all[index]);
      ++step;
    }
    ring_.wait_empty(step);
    at(step).rows = 0;
    __syncwarp();
    ring_.full(step).arrive();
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
  __device__ const Tile& peek(uint32_t step) {
    ring_.wait_full(step);
    return at(step);
  }

 private:
  static constexpr int kDepth = 4;

  __device__ Tile& at(uint32_t step) { return tiles_[step % kDepth]; }

  Tile tiles_[kDepth];
  Ring<kDepth, sizeof(Tile)> ring_;
};

__device__ inline void prefetch_rows(const Element* matrix, const Tile& tile) {
  if (tile.rows > 0) prefetch_bytes(matrix + int64_t(tile.row) * kChannels, tile.rows * kChannels * sizeof(Element));
}

// A mixer's half of a tile's result.
class Mix {
 public:
  static constexpr int kWidth = kChannels / 2;
  static constexpr int kStagingBytes = kMixerWarps * 8 * kLineBytes;

  __device__ explicit Mix(int warp) : warp_(warp) {}

  __device__ int half() const { return warp_ / 4; }

  // Starts sum += weights · kKeys keys, given this mixer's half of their channels.
  template <int kKeys>
  __device__ void start(uint32_t weights, uint32_t own_half) {
    // One wgmma of 256 columns needs more registers than a block of 512 threads starts with.
    constexpr int kPiece = kWidth < 128 ? kWidth : 128, kChunkBytes = kKeys * kLineBytes;
    const AcrossSum keys(own_half, kChunkBytes);
    wgmma_begin(sum);
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
#pragma unroll
      for (int first = 0; first < kWidth; first += kPiece) {
        wgmma<Element, kPiece>(sum + first / 2, AcrossSum(weights, 0), keys.after_chunks(first / kChunk), k, true);
      }
    }
    wgmma_commit();
  }

  // The same, given all their channels.
  template <int kKeys>
  __device__ void start_on_slot(uint32_t weights, uint32_t slot) {
    start<kKeys>(weights, slot + half() * kKeys * kWidth * sizeof(Element));
  }

  __device__ void wait() { wgmma_wait(sum); }

  __device__ void scale(float2 by_row) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sum[i] *= row_half(i) ? by_row.y : by_row.x;
  }

  __device__ void rotate_back(const Tile& tile, const Problem& p) {
    if (half() == 1 && p.rope.pairs > 0) p.rope.undo(sum + (kWidth - kChunk) / 2, tile, p.geometry);
  }

  // Stores the result as whole lines. `staging` is the last block's weights, which both mixers are
  // then done with.
  __device__ void write(Element* matrix, const Tile& tile, uint32_t staging) {
    const int thread = lane(), first_row = 16 * (warp_ % 4) + thread / 8, rows = tile.rows - first_row;
    Element* target = matrix + int64_t(tile.row + first_row) * kChannels + half() * kWidth + thread % 8 * 8;
    staging += warp_ * 8 * kLineBytes;
    const uint32_t scattered = staging + swizzled(thread % 8, thread / 8);
    const uint32_t gathered = staging + swizzled(thread / 8, thread % 8);
    uint4 pieces[kWidth / kChunk][4];  // of every fourth row
    const auto stage = [&](int chunk) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float* x = sum + chunk * kChunk / 2 + 2 * h;
        const auto pair = [&](int j) { return pack(x[4 * j], x[4 * j + 1]); };
        store_matrices(scattered, {pair(0), pair(1), pair(2), pair(3)});
        store_matrices(scattered ^ 64, {pair(4), pair(5), pair(6), pair(7)});
        __syncwarp();
        pieces[chunk][2 * h] = load_shared(gathered);
        pieces[chunk][2 * h + 1] = load_shared((gathered ^ 64) + 4 * kLineBytes);
        __syncwarp();
      }
    };
    sync_group<32 * kMixerWarps>();
    stage(0);
#pragma unroll
    for (int chunk = 0; chunk < kWidth / kChunk; ++chunk) {
      if (chunk + 1 < kWidth / kChunk) stage(chunk + 1);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if (4 * r < rows) store_global(target + 4 * r * kChannels + chunk * kChunk, pieces[chunk][r]);
      }
    }
  }

 private:
  float sum[kWidth / 2] = {};
  int warp_;
};

// `Pass` has the roles as methods, and the `Shared` memory and `Arguments` that they work on.
template <class Pass>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ typename Pass::Arguments a) {
  auto& shared = shared_memory<typename Pass::Shared>();
  if (threadIdx.x == 0) shared.init();
  fence_async();
  __syncthreads();

  // The budgets add up to the SM's registers. A mixer's wgmma needs 154.
  Pass pass{a, a.problem, shared};
  const int warp = warp_in_block();
  if (warp < kMixerWarps) {
    grow_registers<160>();
    shared.deck.for_each([&](const Tile& tile, uint32_t) { pass.mix(tile, Mix(warp)); });
  } else if (warp < kMixerWarps + kScorerWarps) {
    grow_registers<168>();
    const WeightWriter writer;
    shared.deck.for_each([&](const Tile& tile, uint32_t step) { pass.score(tile, step, writer); });
    wait_for_stores();
  } else {
    shrink_registers<24>();
    if (warp == kMixerWarps + kScorerWarps) {
      shared.deck.for_each([&](const Tile& tile, uint32_t step) { pass.load(tile, step); });
    } else if (warp == kMixerWarps + kScorerWarps + 1) {
      shared.deck.deal(a.problem.tiles, [&](const Tile& tile) { pass.prefetch(tile); });
    } else if (warp == kMixerWarps + kScorerWarps + 2) {
      if constexpr (requires { &Pass::keep; }) shared.deck.for_each([&](const Tile& tile, uint32_t) { pass.keep(tile); });
    }
  }
}

}  // namespace c128::attention

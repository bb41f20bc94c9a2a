// Ranks and selects in one kernel, for a prefill of many tokens with short rows.
//
// Persistent blocks take one tile at a time. A block ranks all its keys, and then a warp selects
// for each token, while the SM's other block has the tensor cores. The rows of the scratch belong
// to the blocks, so one pass serves any number of tokens.
#pragma once

#include "indexer/topk/select.cuh"

namespace c128::indexer::fused {

using Tiling = rank::Prefill;
constexpr int kThreads = rank::kThreads<Tiling>, kWarps = kThreads / 32;
constexpr int kTokens = rank::kTokens<Tiling>;
using Tokens = rank::Tokens<kTokens>;
static_assert(kTokens <= kWarps);

struct Shared {
  union {
    rank::Shared<Tiling> ranking;
    select::Histogram histograms[kTokens];
  };
  int next_tile;
};
static_assert(sizeof(Shared::histograms) <=
                  sizeof(rank::Shared<Tiling>::queries) + sizeof(rank::Shared<Tiling>::keys),
              "the histograms must not reach the barriers");

// The tiles are handed out from the last, which sees the most.
struct TileScheduler {
  int tiles;
  uint32_t* taken;  // how many, beyond each block's first

  __device__ int first() const { return tiles - 1 - blockIdx.x; }
  __device__ int next() const { return tiles - 1 - gridDim.x - atomicAdd(taken, 1); }
};

// A barrier must be invalidated before it is set up again.
template <int kStages, int kBytes>
__device__ void invalidate(Ring<kStages, kBytes>& ring) {
  for (int stage = 0; stage < kStages; ++stage) {
    for (const uint32_t barrier : {ring.full(stage).address(), ring.empty(stage).address()}) {
      asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
    }
  }
}

// Resets the scheduler, and serves the tokens that need no scores, with a warp for each. They
// include the padding, which is in no tile.
__global__ void __launch_bounds__(kThreads)
    prepare(const Pass pass, int32_t* indices, const TileScheduler scheduler) {
  admit_next_kernel();
  if (blockIdx.x == 0) pass.batch.check();
  const int token = blockIdx.x * kWarps + threadIdx.x / 32;
  if (token >= pass.stop) return;
  if (token == 0) *scheduler.taken = 0;
  const int count = pass.batch.visible(token).count;
  if (count <= pass.k) select::list_all<32>(indices + int64_t(token) * pass.k, pass.k, count);
}

__global__ void __launch_bounds__(kThreads, Tiling::kResident)
    kernel(const __grid_constant__ rank::Arguments a, int32_t* indices,
           const TileScheduler scheduler) {
  const Pass& pass = a.pass;
  Shared& shared = shared_memory<Shared>();
  await_earlier_kernels();

  for (int tile = scheduler.first(); tile >= 0; tile = uniform(shared.next_tile)) {
    const Tokens tokens(pass, tile);
    const auto ranks_of = [&](int token) {
      return pass.ranks + int64_t(blockIdx.x * kTokens + token - tokens.begin) * pass.pitch;
    };
    const rank::Share share(a, tokens, 0, 1);
    if (share.steps > 0) rank::rank_share(a, tokens, share, shared.ranking, ranks_of);
    __syncthreads();

    int next_tile = 0;
    if (threadIdx.x == 0) {
      next_tile = scheduler.next();
      if (share.steps > 0) {
        invalidate(shared.ranking.query_ring), invalidate(shared.ranking.key_ring);
      }
    }
    const int warp = warp_in_block(), token = tokens.begin + warp;
    const select::Ranks ranks{ranks_of(token), pass.batch.visible(tokens.sequence, token).count};
    if (token < tokens.end && ranks.count > pass.k) {
      select::list_best<32>(indices + int64_t(token) * pass.k, pass.k, ranks,
                            shared.histograms[warp]);
    }
    if (threadIdx.x == 0) shared.next_tile = next_tile;
    __syncthreads();
  }
}

}  // namespace c128::indexer::fused

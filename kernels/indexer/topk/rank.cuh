// Scores every entry that a token sees, and writes each score's rank to scratch memory.
//
// A block keeps a tile of a sequence's tokens in shared memory, and streams their keys past them.
// Each warpgroup serves two of the tokens, and sums while the SM's other three multiply.
#pragma once

#include <cfloat>

#include "indexer/shared/heads.cuh"

namespace c128::indexer {

// One pass over as many tokens as the scratch has room for.
struct Pass {
  Batch batch;
  int start, stop, k;
  uint32_t* ranks;  // [stop - start, pitch]
  int pitch;

  __device__ uint32_t* ranks_of(int token) const { return ranks + int64_t(token - start) * pitch; }
};

// The higher a score, the lower its rank. NaN and -inf tie with the lowest finite score.
__device__ inline uint32_t rank_of(float score) {
  const int bits = __float_as_int(fminf(fmaxf(score, -FLT_MAX), FLT_MAX) + 0.0f);  // -0 becomes 0
  return bits < 0 ? bits : INT32_MAX - bits;
}

namespace rank {

constexpr int kGroups = 2, kThreads = kGroups * kWarpgroup, kTokens = 2 * kGroups;
constexpr int kStages = 3;      // all that fit beside a second block
constexpr int kLeastShare = 4;  // blocks of keys: fewer would not repay the load of the tokens

struct Arguments {
  ChunkMap q, keys;
  Pass pass;
  const float* weights;  // [N, heads]
  int heads;
  const int32_t* pages;  // or null
};

struct Shared {
  Stages<kGroups, 2 * kChunks * ChunkMap::kBytes> queries;  // [chunk][token][head] for each group
  Stages<kStages, kChunks * ChunkMap::kBytes> keys;
  decltype(queries)::Ring query_ring;
  decltype(keys)::Ring key_ring;
};

// Tokens `begin` to `end` − 1. A sequence's first tile has a number that follows from its own row
// of the table, at the price of up to one empty tile a sequence.
struct Tokens {
  __device__ Tokens(const Pass& pass, int tile) {
    const Table& table = pass.batch.table;
    const auto first_token = [&](const Sequence& s) {
      return min(max(s.query_row, pass.start), pass.stop);
    };
    const auto first_tile = [&](const Sequence& s) {
      return (first_token(s) - pass.start) / kTokens + int(&s - table.rows);
    };
    const int index = table.last_index([&](const Sequence& s) { return first_tile(s) <= tile; });
    sequence = table[index];
    begin =
        index < 0 ? 0 : first_token(sequence) + (tile - first_tile(table.rows[index])) * kTokens;
    end = min(begin + kTokens, min(sequence.query_row + sequence.length, pass.stop));
  }

  Sequence sequence;
  int begin, end;
};

// Adds over pairs of lanes. The one without `bit` gets the sum of `a`, and the other that of `b`.
__device__ inline float fold(float a, float b, int bit) {
  const bool keeps_b = threadIdx.x & bit;
  return (keeps_b ? b : a) + __shfl_xor_sync(kWholeWarp, keeps_b ? a : b, bit);
}

// Block (tile, split) serves a share of a tile's keys. Its first warp also issues the loads.
__global__ void __launch_bounds__(kThreads, 2) kernel(const __grid_constant__ Arguments a) {
  const Pass& pass = a.pass;
  const Tokens tokens(pass, gridDim.x - 1 - blockIdx.x);  // the last see the most, so they go first
  if (tokens.begin >= tokens.end) return;
  const Visible all = pass.batch.visible(tokens.sequence, tokens.end - 1);
  const int lead = a.pages ? all.first % kBlockKeys : 0;  // which makes each block a page
  const int blocks = ceil_div(lead + all.count, kBlockKeys);
  const int share = max(kLeastShare, ceil_div(blocks, int(gridDim.y)));
  const int first_block = blockIdx.y * share;
  const int steps = __shfl_sync(kWholeWarp, min(share, blocks - first_block), 0);
  if (all.count <= pass.k || steps <= 0) return;
  const int first_entry = first_block * kBlockKeys - lead;

  Shared& shared = shared_memory<Shared>();
  const int groups = ceil_div(tokens.end - tokens.begin, 2);
  if (threadIdx.x == 0) shared.query_ring.init(1, 1), shared.key_ring.init(1, 4 * groups);
  fence_async();
  __syncthreads();
  const int warp = warp_in_block(), group = warp / 4;
  if (group >= groups) return;

  // A lone token is served twice.
  const auto token = [&](int t) { return min(tokens.begin + 2 * group + t, tokens.end - 1); };
  const auto load_keys = [&](int step) {
    if (warp != 0 || step >= steps) return;
    const int entry = first_entry + step * kBlockKeys, place = all.first + entry;
    const int row = a.pages ? a.pages[place / kBlockKeys] * kBlockKeys : place;
    Barrier& done = shared.key_ring.expect(step);
    for (int i = 0; i < kChunks; ++i) {
      a.keys.load(shared.keys[step] + i * ChunkMap::kBytes, done, row, 0, all.count - entry, i);
    }
  };
  if (warp % 4 == 0) {
    Barrier& done = shared.query_ring.expect(group);
    for (int i = 0; i < 2 * kChunks; ++i) {
      a.q.load(shared.queries[group] + i * ChunkMap::kBytes, done, token(i % 2) * a.heads, 0,
               a.heads, i / 2);
    }
  }
  for (int step = 0; step < kStages - 1; ++step) load_keys(step);

  const PerHead weights[] = {{a.weights + int64_t(token(0)) * a.heads, a.heads},
                             {a.weights + int64_t(token(1)) * a.heads, a.heads}};
  // The four threads of a row each end with one of its two keys, for one of the two tokens.
  const int own_token = token(lane() / 2 % 2), own_entry = first_entry + tile_row(lane() % 2);
  const unsigned count = pass.batch.visible(tokens.sequence, own_token).count;
  uint32_t* ranks = pass.ranks_of(own_token);

  shared.query_ring.wait_full(group);
  const AlongSum queries(shared.queries[group], 2 * ChunkMap::kBytes);
  float dots[2 * kDots];
  for (int step = 0; step < steps; ++step) {
    const AlongSum keys(shared.keys[step], ChunkMap::kBytes);
    shared.key_ring.wait_full(step);
    wgmma_begin(dots);
#pragma unroll
    for (int k = 0; k < kSteps; ++k) wgmma<Element, 2 * kHeads>(dots, keys, queries, k, k > 0);
    wgmma_commit();
    load_keys(step + kStages - 1);
    wgmma_wait(dots);
    shared.key_ring.empty(step).arrive();

    clear_spare_heads(dots, a.heads), clear_spare_heads(dots + kDots, a.heads);
    const auto of_token = [&](int t) {
      const float* own = dots + t * kDots;
      return fold(partial_score(own, weights[t], 0), partial_score(own, weights[t], 1), 1);
    };
    const float score = fold(of_token(0), of_token(1), 2);
    const unsigned entry = own_entry + step * kBlockKeys;
    if (entry < count) ranks[entry] = rank_of(score);
  }
}

}  // namespace rank
}  // namespace c128::indexer

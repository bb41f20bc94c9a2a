// Scores every entry that a token sees, and writes each score's rank to scratch memory.
//
// A block keeps a tile of a sequence's tokens in shared memory, and streams their keys past them.
// A warpgroup multiplies and then sums, while the SM's others do the opposite. In FP8 the block
// rounds its queries itself, and the keys come as pages with scales.
#pragma once

#include <cfloat>

#include "indexer/topk/fp8.cuh"

namespace c128::indexer {

// One pass over as many tokens as the scratch has room for.
struct Pass {
  Batch batch;
  int start, stop, k;
  uint32_t* ranks;  // [rows, pitch]
  int rows, pitch;

  // A token has a row to itself, or else row i holds token i of every sequence, each at the place
  // of its sequence's entries.
  bool shares_rows;

  __device__ uint32_t* ranks_of(const Sequence& s, int token) const {
    if (!shares_rows) return ranks + int64_t(token - start) * pitch;
    return ranks + int64_t(min(token - s.query_row, rows - 1)) * pitch + s.entry_row;
  }
};

// The higher a score, the lower its rank. NaN and -inf tie with the lowest finite score.
__device__ inline uint32_t rank_of(float score) {
  const int bits = __float_as_int(fminf(fmaxf(score, -FLT_MAX), FLT_MAX) + 0.0f);  // -0 becomes 0
  return bits < 0 ? bits : INT32_MAX - bits;
}

namespace rank {

constexpr bool kFp8 = C128_FP8;
constexpr int kLines = kFp8 ? 1 : kChunks;  // of a key or a head
constexpr int kLeastShare = 4;  // blocks of keys: fewer would not repay the load of the tokens

// A tiling has kGroups warpgroups of kGroupTokens tokens each, and all the stages that leave room
// for kResident blocks on an SM. Loads run kAhead steps ahead.
//
// In a prefill the tensor cores set the speed, so a warpgroup multiplies 128 heads at once. With a
// stage to spare, the warp that loads need not wait for the other warpgroup.
struct Prefill {
  static constexpr int kGroups = 2, kGroupTokens = 128 / kHeads, kResident = 2;
  static constexpr int kStages = kFp8 ? 6 : 3, kAhead = kFp8 ? 4 : 2;
  static constexpr Use kKeyUse = Use::kShared;
};

// In a decode no two tokens share a key and memory sets the speed, so blocks are small and many.
struct Decode {
  static constexpr int kGroups = 1, kGroupTokens = 1, kResident = kFp8 ? 4 : 3;
  static constexpr int kStages = kFp8 ? 5 : 3, kAhead = kStages - 1;
  static constexpr Use kKeyUse = Use::kLast;  // which leaves the ranks in L2
};

template <class Tiling>
constexpr int kThreads = Tiling::kGroups * kWarpgroup;
template <class Tiling>
constexpr int kTokens = Tiling::kGroups * Tiling::kGroupTokens;

struct Arguments {
  HeadMap q;
  ChunkMap keys;
  Pass pass;
  const float* weights;  // [N, heads]
  int heads;
  const int32_t* pages;     // or null
  const Element* q_rows;    // for FP8
  const uint8_t* key_pool;  // what `keys` describes
};

template <class Tiling>
struct Shared {
  static constexpr int kGroups = Tiling::kGroups, kStages = Tiling::kStages;
  static constexpr int kColumns = Tiling::kGroupTokens * kHeads;

  Stages<kGroups, kLines * kColumns * kLineBytes> queries;  // [chunk][token][head] for each group
  Stages<kStages, kLines * ChunkMap::kBytes> keys;
  alignas(16) float key_scales[kFp8 ? kStages : 1][kBlockKeys];
  float weights[kGroups][kFp8 ? kColumns : 1];  // times the scales of their heads
  typename decltype(queries)::Ring query_ring;
  typename decltype(keys)::Ring key_ring;
};

// Tokens `begin` to `end` − 1. A sequence's first tile has a number that follows from its own row
// of the table, at the price of up to one empty tile a sequence.
template <int kTokens>
struct Tokens {
  static int tiles(const Pass& pass) {
    return (pass.stop - pass.start) / kTokens + (kTokens > 1 ? pass.batch.table.size + 1 : 0);
  }

  __device__ Tokens(const Pass& pass, int tile) {
    if (kTokens == 1) {
      // Each step of the search would otherwise wait for a miss of its own.
      if (threadIdx.x < pass.batch.table.size) prefetch_to_l1(pass.batch.table.rows + threadIdx.x);
      begin = pass.start + tile, end = begin + 1, sequence = pass.batch.owner(begin);
      return;
    }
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

// A warpgroup rounds the heads of token(0), token(1) and so on into kCount `lines` of shared
// memory. relu(s · x) is s · relu(x), so a head's scale goes into its weight.
template <int kCount, class Token>
__device__ void round_queries(const Arguments& a, Token token, uint32_t lines,
                              float (&scaled_weights)[kCount]) {
  constexpr int kAtOnce = kWarpgroup / fp8::kRowThreads, kTurns = kCount / kAtOnce;
  const int thread = threadIdx.x % kWarpgroup, first = thread / fp8::kRowThreads;
  fp8::Piece pieces[kTurns] = {};
  float weights[kTurns] = {};
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int head = turn * kAtOnce % kHeads + first;
    const int64_t row = int64_t(token(turn * kAtOnce / kHeads)) * a.heads + head;
    if (head < a.heads)
      pieces[turn] = fp8::Piece::load(a.q_rows + row * kChannels), weights[turn] = a.weights[row];
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int column = turn * kAtOnce + first;
    const float scale = pieces[turn].scale();
    store_shared(lines + swizzled(column, thread % fp8::kRowThreads), pieces[turn].bytes(scale));
    if (thread % fp8::kRowThreads == 0) scaled_weights[column] = weights[turn] * scale;
  }
  fence_async();
}

// Starts the load of the 64 keys from entry row `first`, of which `count` are wanted.
template <class Tiling>
__device__ void load_keys(const Arguments& a, Shared<Tiling>& shared, int step, int first,
                          int count) {
  const int page = a.pages ? a.pages[first / kBlockKeys] : first / kBlockKeys;
  if constexpr (kFp8) {
    const int line = page * fp8::kPageLines;
    Barrier& done = shared.key_ring.expect(step, ChunkMap::kBytes + fp8::kScaleBytes);
    a.keys.load<Tiling::kKeyUse>(shared.keys[step], done, line, 0, kBlockKeys);
    load_bytes(shared_address(shared.key_scales[step % Tiling::kStages]), done,
               a.key_pool + int64_t(line + kBlockKeys) * kLineBytes, fp8::kScaleBytes);
  } else {
    Barrier& done = shared.key_ring.expect(step);
    for (int i = 0; i < kChunks; ++i) {
      a.keys.load<Tiling::kKeyUse>(shared.keys[step] + i * ChunkMap::kBytes, done,
                                   a.pages ? page * kBlockKeys : first, 0, count, i);
    }
  }
}

// One split's share of the keys that a tile sees. It has no steps if the tile needs no scores.
struct Share {
  template <class Tile>
  __device__ Share(const Arguments& a, const Tile& tokens, int split, int splits)
      : all(a.pass.batch.visible(tokens.sequence, tokens.end - 1)) {
    const int lead = kFp8 || a.pages ? all.first % kBlockKeys : 0;  // which makes each block a page
    const int blocks = ceil_div(lead + all.count, kBlockKeys);
    const int most = max(kLeastShare, ceil_div(blocks, splits)), first_block = split * most;
    const bool is_needed = tokens.begin < tokens.end && all.count > a.pass.k;
    first_entry = first_block * kBlockKeys - lead;
    steps = uniform(is_needed ? min(most, blocks - first_block) : 0);
  }

  Visible all;
  int first_entry, steps;
};

// Writes a share's ranks to ranks_of(token). A whole block calls it, and its first warp also loads.
template <class Tiling, class Rows>
__device__ void rank_share(const Arguments& a, const Tokens<kTokens<Tiling>>& tokens,
                           const Share& share, Shared<Tiling>& shared, Rows ranks_of) {
  constexpr int kGroupTokens = Tiling::kGroupTokens, kColumns = Shared<Tiling>::kColumns;
  static_assert(Tiling::kResident * (sizeof(shared) + 1024) <= 228 * 1024);
  const int groups = ceil_div(tokens.end - tokens.begin, kGroupTokens);
  if (threadIdx.x == 0) shared.query_ring.init(1, 1), shared.key_ring.init(1, 4 * groups);
  fence_async();
  __syncthreads();
  const int warp = warp_in_block(), group = warp / 4;
  if (group >= groups) return;

  // The last token also takes the places that are left.
  const auto token = [&](int t) {
    return min(tokens.begin + kGroupTokens * group + t, tokens.end - 1);
  };
  const auto load_step = [&](int step) {
    if (warp != 0 || step >= share.steps) return;
    const int entry = share.first_entry + step * kBlockKeys;
    load_keys(a, shared, step, share.all.first + entry, share.all.count - entry);
  };
  if (!kFp8 && warp % 4 == 0) {
    Barrier& done = shared.query_ring.expect(group);
    for (int i = 0; i < kGroupTokens * kChunks; ++i) {
      a.q.load(shared.queries[group] + i * HeadMap::kBytes, done, token(i % kGroupTokens) * a.heads,
               0, a.heads, i / kGroupTokens);
    }
  }
  if (kGroupTokens == 1 && a.pages && warp == 0) {  // this would slow a prefill by 4%
    const int first_page = (share.all.first + share.first_entry) / kBlockKeys;
    prefetch_to_l1(a.pages + first_page + min(lane(), share.steps - 1));
  }
  for (int step = 0; step < Tiling::kAhead; ++step) load_step(step);
  if constexpr (kFp8) {
    round_queries(a, token, shared.queries[group], shared.weights[group]);
    static_assert(Tiling::kGroups <= 2);
    group == 0 ? sync_group<kWarpgroup, 1>() : sync_group<kWarpgroup, 2>();
  }

  PerHead weights[kGroupTokens];
#pragma unroll
  for (int t = 0; t < kGroupTokens; ++t) {
    weights[t] = kFp8 ? PerHead(shared.weights[group] + t * kHeads, kHeads)
                      : PerHead(a.weights + int64_t(token(t)) * a.heads, a.heads);
  }
  // Of each pair of tokens, the four threads of a row end with one token and one of its two keys.
  // A single token is paired with itself.
  constexpr int kPairs = ceil_div(kGroupTokens, 2);
  const int own_key = tile_row(lane() % 2), own_entry = share.first_entry + own_key;
  unsigned counts[kPairs];
  uint32_t* ranks[kPairs];
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    const int own_token = token(2 * pair + lane() / 2 % 2);
    counts[pair] = a.pass.batch.visible(tokens.sequence, own_token).count;
    ranks[pair] = ranks_of(own_token);
  }

  if constexpr (!kFp8) shared.query_ring.wait_full(group);
  const AlongSum queries(shared.queries[group], kColumns * kLineBytes);
  float dots[kGroupTokens * kDots];
  for (int step = 0; step < share.steps; ++step) {
    const AlongSum keys(shared.keys[step], ChunkMap::kBytes);
    shared.key_ring.wait_full(step);
    wgmma_begin(dots);
#pragma unroll
    for (int k = 0; k < 4 * kLines; ++k) {
      if constexpr (kFp8) {
        wgmma_fp8<kColumns>(dots, keys, queries, k, k > 0);
      } else {
        wgmma<Element, kColumns>(dots, keys, queries, k, k > 0);
      }
    }
    wgmma_commit();
    const float key_scale = kFp8 ? shared.key_scales[step % Tiling::kStages][own_key] : 1;
    load_step(step + Tiling::kAhead);
    wgmma_wait(dots);
    shared.key_ring.empty(step).arrive();

    // In FP8 no key is infinite, and one of NaN has a scale of NaN.
#pragma unroll
    for (int t = 0; t < kGroupTokens && !kFp8; ++t) clear_spare_heads(dots + t * kDots, a.heads);
    const auto of_token = [&](int t) {
      const float* own = dots + t * kDots;
      return fold(partial_score(own, weights[t], 0), partial_score(own, weights[t], 1), 1);
    };
    const unsigned entry = own_entry + step * kBlockKeys;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const float even = of_token(2 * pair), odd = kGroupTokens > 1 ? of_token(2 * pair + 1) : even;
      const float score = fold(even, odd, 2) * key_scale;
      if (entry < counts[pair]) ranks[pair][entry] = rank_of(score);
    }
  }
}

// The grid is (tile, split). The last tiles see the most, so they go first.
template <class Tiling>
__global__ void __launch_bounds__(kThreads<Tiling>, Tiling::kResident)
    kernel(const __grid_constant__ Arguments a) {
  admit_next_kernel();
  const Tokens<kTokens<Tiling>> tokens(a.pass, gridDim.x - 1 - blockIdx.x);
  const Share share(a, tokens, blockIdx.y, gridDim.y);
  if (share.steps <= 0) return;
  rank_share(a, tokens, share, shared_memory<Shared<Tiling>>(),
             [&](int token) { return a.pass.ranks_of(tokens.sequence, token); });
}

}  // namespace rank
}  // namespace c128::indexer

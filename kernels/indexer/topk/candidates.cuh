// Ranks only the entries of a token's candidates.
//
// No two tokens need share a key, so a block serves one token and gathers as `listed.cuh` does. The
// gather is limited by L2, and hides the products.
#pragma once

#include "indexer/shared/listed.cuh"
#include "indexer/topk/select.cuh"

namespace c128::indexer::candidates {

using rank::kFp8;
using Keys = ListedKeys<kFp8 ? 3 : 2, kFp8>;  // with 16 KiB of copies under way

// The slots of a block. With more, a decode would use fewer SMs. With fewer, the load of the
// token's heads would add over 3% to that of the keys.
constexpr int kShare = 1024;

// A column is a *slot*, a place among the entries of a token's candidates. They ascend, so the
// slots that the token sees come first. If they do not, the result is wrong but every access stays
// within its tensor. See `select::Entries`.
struct Columns {
  const int32_t* blocks;  // [N, width]
  int width, size;

  __host__ __device__ int most(int visible) const {
    return std::min<int64_t>(int64_t(width) * size, visible);
  }

  template <int kThreads>
  __device__ int count(int token, int visible) const {
    int seen = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < width; i += kThreads) {
      const int64_t first = first_entry(token, i);
      seen += first >= 0 && first < visible ? min(visible - int(first), size) : 0;
    }
    return min(unsigned(select::scan<kThreads>(seen).total), unsigned(visible));
  }

  __device__ void renumber(int token, int32_t* chosen, int count) const {
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) chosen[i] = entry_of(token, chosen[i]);
  }

  // It is negative where there is no candidate.
  __device__ int64_t entry_of(int token, unsigned slot) const {
    return first_entry(token, slot / size) + slot % size;
  }

  __device__ int64_t first_entry(int token, int candidate) const {
    return int64_t(__ldg(blocks + int64_t(token) * width + candidate)) * size;
  }
};

struct Shared {
  Heads heads;
  Keys::Room keys;
  int32_t rows[kShare];  // of the pool, or -1
  float key_scales[kFp8 ? kShare : 1];
  float weights[kHeads];  // for FP8, times the scales of their heads
  Barrier loaded;
};

// Finds where the keys of so many `slots` from `first` are stored. Each loop's loads run together.
__device__ inline void find_keys(const rank::Arguments& a, const Columns& columns, int token,
                                 const Visible& visible, int first, int slots, Shared& shared) {
  constexpr int kOwn = kShare / kWarpgroup, kPageRows = kFp8 ? fp8::kPageLines : kBlockKeys;
  int rows[kOwn], pages[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int slot = min(i * kWarpgroup + int(threadIdx.x), slots - 1);
    const int64_t entry = columns.entry_of(token, first + slot);
    rows[i] = entry >= 0 && entry < visible.count ? visible.first + int(entry) : -1;
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int page = max(rows[i], visible.first) / kBlockKeys;
    pages[i] = a.pages ? __ldg(a.pages + page) : page;
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int slot = i * kWarpgroup + threadIdx.x, key = unsigned(rows[i]) % kBlockKeys;
    shared.rows[slot] = rows[i] < 0 ? -1 : pages[i] * kPageRows + key;
    if constexpr (kFp8) shared.key_scales[slot] = __ldg(fp8::scales_of(a.key_pool, pages[i]) + key);
  }
}

// The grid is (token, share). The blocks that run together then serve the same share of nearby
// tokens, whose keys lie in a narrow range of the entries and stay in L2.
__global__ void __launch_bounds__(kWarpgroup)
    kernel(const __grid_constant__ rank::Arguments a, const Columns columns) {
  const Pass& pass = a.pass;
  const int token = pass.start + blockIdx.x, first = blockIdx.y * kShare;
  const Sequence sequence = pass.batch.owner(token);
  const Visible visible = pass.batch.visible(sequence, token);
  const int most = columns.most(visible.count), slots = min(kShare, most - first);
  if (most <= pass.k || slots <= 0) return;

  Shared& shared = shared_memory<Shared>();
  if constexpr (kFp8) {
    rank::round_queries(a, [&](int) { return token; }, shared.heads.chunk(0), shared.weights);
  } else {
    shared.heads.load(a.q, token * a.heads, a.heads, shared.loaded);
  }
  find_keys(a, columns, token, visible, first, slots, shared);
  __syncthreads();

  const Lists pool{.keys = reinterpret_cast<const Element*>(a.key_pool), .slots = slots};
  Keys keys(pool, shared.rows, {0, INT32_MAX}, shared.keys);
  const PerHead weights(kFp8 ? shared.weights : a.weights + int64_t(token) * a.heads, a.heads);
  uint32_t* ranks = pass.ranks_of(sequence, token) + first;
  if constexpr (!kFp8) shared.loaded.wait(0);

  float dots[kDots];
  for (int block = 0; block < keys.blocks(); ++block) {
    keys.multiply(dots, shared.heads, block);
    clear_spare_heads(dots, a.heads);
    const int slot = block * kBlockKeys + tile_row(lane() % 2);
    float score = rank::fold(partial_score(dots, weights, 0), partial_score(dots, weights, 1), 1);
    score += __shfl_xor_sync(kWholeWarp, score, 2);
    if constexpr (kFp8) score *= shared.key_scales[slot];
    if (lane() % 4 < 2 && slot < slots) ranks[slot] = rank_of(score);
  }
}

}  // namespace c128::indexer::candidates

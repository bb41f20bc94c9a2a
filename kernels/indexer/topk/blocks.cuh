// Ranks the blocks of `index_blocks`, once `rank.cuh` has ranked their entries.
#pragma once

#include "indexer/topk/select.cuh"

namespace c128::indexer::blocks {

constexpr int kThreads = 256;
constexpr uint32_t kTopRank = 0;  // before that of any score

// Column i is the block of the `size` entries from i · size. See `select::Entries`.
struct Columns : select::Entries {
  int size;
  uint32_t* entry_ranks;  // a second scratch, [rows, entry_pitch]
  int entry_pitch;

  __host__ __device__ int most(int visible) const { return ceil_div(unsigned(visible), size); }

  template <int kThreads>
  __device__ int count(int token, int visible) const {
    return most(visible);
  }

  // The pass that ranks the entries. A token needs no scores until it sees more than k blocks.
  Pass of_entries(Pass pass) const {
    pass.k = std::min<int64_t>(int64_t(pass.k) * size, INT32_MAX);
    pass.ranks = entry_ranks, pass.pitch = entry_pitch;
    return pass;
  }
};

// The grid is (token, split). A thread takes one block of entries at a time.
__global__ void __launch_bounds__(kThreads)
    kernel(const Pass pass, const Pass of_entries, const Columns columns) {
  const int token = pass.start + blockIdx.x;
  const Sequence sequence = pass.batch.owner(token);
  const int count = columns.most(pass.batch.visible(sequence, token).count);
  if (count <= pass.k) return;
  const uint32_t* entry_ranks = of_entries.ranks_of(sequence, token);
  uint32_t* ranks = pass.ranks_of(sequence, token);

  // The last block is always taken, and the token sees the whole of every other.
  if (blockIdx.y == 0 && threadIdx.x == 0) ranks[count - 1] = kTopRank;
  for (int block = blockIdx.y * kThreads + threadIdx.x; block < count - 1;
       block += gridDim.y * kThreads) {
    const uint32_t* own = entry_ranks + block * columns.size;
    uint32_t best = UINT32_MAX;
#pragma unroll 8
    for (int i = 0; i < columns.size; ++i) best = min(best, __ldg(own + i));
    ranks[block] = best;
  }
}

}  // namespace c128::indexer::blocks

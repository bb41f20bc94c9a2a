// Lists the columns with a token's k lowest ranks. A block serves one token.
//
// Histograms of the ranks' digits narrow an interval that holds the k-th. The columns below that
// interval are chosen, and as many of the first within it as make k.
#pragma once

#include "indexer/topk/rank.cuh"

namespace c128::indexer::select {

constexpr int kDigitBits = 10, kBins = 1 << kDigitBits;  // 11 is 20% slower on short rows

// What the scratch's columns stand for. The other kinds are in `blocks.cuh` and `candidates.cuh`.
struct Entries {
  // The most columns that a token can have if it sees so many entries.
  __host__ __device__ int most(int visible) const { return visible; }

  // How many it has. A whole block calls this and the next.
  template <int kThreads>
  __device__ int count(int token, int visible) const {
    return visible;
  }

  // Turns the columns that were just chosen into the numbers that the result holds.
  __device__ void renumber(int token, int32_t* chosen, int count) const {}
};

struct Interval {
  uint32_t low, span;  // from low to low + span
  int held, wanted;    // how many ranks lie in it, and how many of those are chosen

  __device__ bool has(uint32_t rank) const { return rank - low <= span; }
};

struct Ranks {
  const uint32_t* values;
  int count;

  // Those past the end rank after any score.
  __device__ uint4 four_from(int column) const {
    constexpr uint32_t kLast = UINT32_MAX;
    const int left = count - column;
    if (left <= 0) return {kLast, kLast, kLast, kLast};
    const uint4 x = *reinterpret_cast<const uint4*>(values + column);
    return {x.x, left > 1 ? x.y : kLast, left > 2 ? x.z : kLast, left > 3 ? x.w : kLast};
  }
};

struct Sums {
  int before, total;
};

// The prefix sum and the total of one number from each thread of the block.
template <int kThreads>
__device__ Sums scan(int value) {
  __shared__ int of_warps[kThreads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  if (lane == 31) of_warps[warp] = sum;
  __syncthreads();
  const int of_warp = lane < kThreads / 32 ? of_warps[lane] : 0;
  __syncthreads();
  return {sum - value + __reduce_add_sync(kWholeWarp, lane < warp ? of_warp : 0),
          __reduce_add_sync(kWholeWarp, of_warp)};
}

// The part of `interval`, 2^shift wide, that holds its last wanted rank.
template <int kThreads>
__device__ Interval narrow(const Interval& interval, int shift, const Ranks& ranks) {
  constexpr int kOwn = kBins / kThreads, kLoads = 4;
  __shared__ __align__(16) int bins[kBins];
  __shared__ Interval part;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) bins[i * kThreads + threadIdx.x] = 0;
  __syncthreads();

  for (int first = 4 * threadIdx.x; first < ranks.count; first += 4 * kLoads * kThreads) {
    uint4 loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) loaded[i] = ranks.four_from(first + 4 * i * kThreads);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + 4 * i * kThreads >= ranks.count) break;
#pragma unroll
      for (const uint32_t rank : {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w}) {
        if (interval.has(rank)) atomicAdd(&bins[(rank - interval.low) >> shift], 1);
      }
    }
  }
  __syncthreads();

  int held = 0;
  uint32_t bin = threadIdx.x * kOwn;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) held += bins[bin + i];
  int wanted = interval.wanted - scan<kThreads>(held).before;
  if (0 < wanted && wanted <= held) {
    while (wanted > bins[bin]) wanted -= bins[bin++];
    part = {interval.low + (bin << shift), (1u << shift) - 1, bins[bin], wanted};
  }
  __syncthreads();
  return part;
}

template <int kThreads>
__device__ void list(int32_t* indices, const Interval& interval, const Ranks& ranks) {
  constexpr int kOwn = 8, kWithin = 1 << 16;  // one scan adds both counts
  int all_below = 0, all_within = 0;
  for (int start = 0; start < ranks.count; start += kOwn * kThreads) {
    const int first = start + kOwn * threadIdx.x;
    const uint4 a = ranks.four_from(first), b = ranks.four_from(first + 4);
    const uint32_t own[kOwn] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    int counts = 0;
#pragma unroll
    for (const uint32_t rank : own) counts += interval.has(rank) ? kWithin : rank < interval.low;
    const Sums sums = scan<kThreads>(counts);
    if (counts > 0) {
      int room = interval.wanted - all_within - sums.before / kWithin;
      int place = all_below + sums.before % kWithin + interval.wanted - max(room, 0);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const bool is_chosen = interval.has(own[i]) ? room-- > 0 : own[i] < interval.low;
        if (is_chosen) indices[place++] = first + i;
      }
    }
    all_below += sums.total % kWithin, all_within += sums.total / kWithin;
  }
}

template <int kThreads, class Columns>
__global__ void __launch_bounds__(kThreads)
    kernel(const Pass pass, int32_t* all_indices, const Columns columns) {
  if (blockIdx.x == 0) pass.batch.check();
  const int token = pass.stop - 1 - blockIdx.x;
  const Sequence sequence = pass.batch.owner(token);
  C128_DEVICE_ASSERT(!pass.shares_rows || sequence.length <= pass.rows,
                     "a sequence has more tokens than longest");
  const Ranks ranks{
      pass.ranks_of(sequence, token),
      columns.template count<kThreads>(token, pass.batch.visible(sequence, token).count)};
  int32_t* indices = all_indices + int64_t(token) * pass.k;
  await_earlier_kernels();  // it starts early only after ranking, which writes nothing read above
  if (ranks.count <= pass.k) {
    for (int i = threadIdx.x; i < pass.k; i += kThreads) indices[i] = i < ranks.count ? i : -1;
    return columns.renumber(token, indices, ranks.count);
  }
  Interval interval{0, UINT32_MAX, ranks.count, pass.k};
  for (int bits = 32; bits > 0 && interval.held > interval.wanted; bits -= kDigitBits) {
    interval = narrow<kThreads>(interval, max(bits - kDigitBits, 0), ranks);
  }
  list<kThreads>(indices, interval, ranks);
  columns.renumber(token, indices, pass.k);
}

}  // namespace c128::indexer::select

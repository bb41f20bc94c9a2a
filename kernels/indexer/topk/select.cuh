// Lists the columns with a token's k lowest ranks. A *team* of kThreads serves one token: a whole
// block, or a single warp.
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

struct Histogram {
  alignas(16) int bins[kBins];
  Interval part;
};

template <int kThreads>
__device__ void sync_team() {
  kThreads == 32 ? __syncwarp() : __syncthreads();
}

// The loads of four ranks that a thread has under way. No other warp fills a single warp's waits.
template <int kThreads>
constexpr int kLoadsOf = kThreads == 32 ? 8 : 4;

// The prefix sum and the total of one number from each thread of the team.
template <int kThreads>
__device__ Sums scan(int value) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  if constexpr (kThreads == 32) {
    return {sum - value, __shfl_sync(kWholeWarp, sum, 31)};
  } else {
    __shared__ int of_warps[kThreads / 32];
    if (lane == 31) of_warps[warp] = sum;
    __syncthreads();
    const int of_warp = lane < kThreads / 32 ? of_warps[lane] : 0;
    __syncthreads();
    return {sum - value + __reduce_add_sync(kWholeWarp, lane < warp ? of_warp : 0),
            __reduce_add_sync(kWholeWarp, of_warp)};
  }
}

// Neighbouring threads start at different places in their bins, and so in different banks.
template <int kCount>
__device__ int sum_of(const int* bins) {
  constexpr int kWidth = std::min(kCount, 4), kVectors = kCount / kWidth;
  struct alignas(kWidth * sizeof(int)) Vector {
    int counts[kWidth];
  };
  int sum = 0;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const Vector vector = reinterpret_cast<const Vector*>(bins)[(i + threadIdx.x) % kVectors];
#pragma unroll
    for (const int count : vector.counts) sum += count;
  }
  return sum;
}

// The part of `interval`, 2^shift wide, that holds its last wanted rank.
template <int kThreads>
__device__ Interval narrow(const Interval& interval, int shift, const Ranks& ranks,
                           Histogram& histogram) {
  constexpr int kOwn = kBins / kThreads, kLoads = kLoadsOf<kThreads>;
  const int thread = threadIdx.x % kThreads;
  auto& [bins, part] = histogram;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) bins[i * kThreads + thread] = 0;
  sync_team<kThreads>();

  for (int first = 4 * thread; first < ranks.count; first += 4 * kLoads * kThreads) {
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
  sync_team<kThreads>();

  uint32_t bin = thread * kOwn;
  const int held = sum_of<kOwn>(bins + bin);
  int wanted = interval.wanted - scan<kThreads>(held).before;
  if (0 < wanted && wanted <= held) {
    while (wanted > bins[bin]) wanted -= bins[bin++];
    part = {interval.low + (bin << shift), (1u << shift) - 1, bins[bin], wanted};
  }
  sync_team<kThreads>();
  return part;
}

template <int kThreads>
__device__ void list(int32_t* indices, const Interval& interval, const Ranks& ranks) {
  constexpr int kOwn = 2 * kLoadsOf<kThreads>, kWithin = 1 << 16;  // one scan adds both counts
  int all_below = 0, all_within = 0;
  for (int start = 0; start < ranks.count; start += kOwn * kThreads) {
    const int first = start + kOwn * (threadIdx.x % kThreads);
    uint32_t own[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; i += 4) {
      const uint4 x = ranks.four_from(first + i);
      own[i] = x.x, own[i + 1] = x.y, own[i + 2] = x.z, own[i + 3] = x.w;
    }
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

// For a token with at most k columns.
template <int kThreads>
__device__ void list_all(int32_t* indices, int k, int count) {
  for (int i = threadIdx.x % kThreads; i < k; i += kThreads) indices[i] = i < count ? i : -1;
}

// For one with more.
template <int kThreads>
__device__ void list_best(int32_t* indices, int k, const Ranks& ranks, Histogram& histogram) {
  Interval interval{0, UINT32_MAX, ranks.count, k};
  for (int bits = 32; bits > 0 && interval.held > interval.wanted; bits -= kDigitBits) {
    interval = narrow<kThreads>(interval, max(bits - kDigitBits, 0), ranks, histogram);
  }
  if (k > kBins) return list<kThreads>(indices, interval, ranks);

  // Each thread's few indices would take a request to L2 apiece, so they are gathered in the bins.
  list<kThreads>(histogram.bins, interval, ranks);
  sync_team<kThreads>();
  for (int i = threadIdx.x % kThreads; i < k; i += kThreads) indices[i] = histogram.bins[i];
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
    list_all<kThreads>(indices, pass.k, ranks.count);
    return columns.renumber(token, indices, ranks.count);
  }
  __shared__ Histogram histogram;
  list_best<kThreads>(indices, pass.k, ranks, histogram);
  columns.renumber(token, indices, pass.k);
}

}  // namespace c128::indexer::select

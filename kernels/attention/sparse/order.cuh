// Puts each token's list roughly in order, and moves the places that name no key to its end.
//
// The backward needs that to keep the rows that it adds to in L2, as `pace.cuh` explains. A
// short sequence's rows all fit, so its lists stay as they are.
#pragma once

#include "attention/shared/hopper/grad_listed/pace.cuh"

namespace c128::attention::order {

constexpr int kThreads = 256;
constexpr int kBucketBits = 5;   // a bucket for each lane
constexpr int kLeastShift = 10;  // smaller buckets would only scatter the writes

struct Arguments {
  Table table, kv_table;
  const int32_t* lists;  // [N, size]
  int32_t* ordered;
  int tokens, size;
};

// Of the lanes that hold a key, those whose `bucket` is this lane's number.
__device__ inline uint32_t members(bool has_key, uint32_t bucket) {
  uint32_t lanes = __ballot_sync(kWholeWarp, has_key);
#pragma unroll
  for (int bit = 0; bit < kBucketBits; ++bit) {
    const uint32_t set = __ballot_sync(kWholeWarp, bucket >> bit & 1);
    lanes &= threadIdx.x >> bit & 1 ? set : ~set;
  }
  return lanes;
}

// A warp does a stable counting sort of one list, by the keys' highest bits.
__global__ void __launch_bounds__(kThreads) kernel(const Arguments a) {
  const int token = blockIdx.x * (kThreads / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (token >= a.tokens) return;
  const int index = a.table.last_index([&](const Sequence& s) { return s.query_row <= token; });
  const uint32_t keys = max(a.kv_table[index].length, 0);
  const int shift = max(kLeastShift, 32 - kBucketBits - __clz(max(keys, 1u) - 1));
  const int32_t* list = a.lists + int64_t(token) * a.size;
  int32_t* ordered = a.ordered + int64_t(token) * a.size;
  if (keys < pace::kLeastRows) {
    for (int place = lane; place < a.size; place += 32) ordered[place] = __ldg(list + place);
    return;
  }

  const auto for_keys = [&](auto visit) {
    constexpr int kLoads = 8;
    for (int first = 0; first < a.size; first += 32 * kLoads) {
      uint32_t loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int place = first + 32 * i + lane;
        loaded[i] = place < a.size ? __ldg(list + place) : -1;
      }
#pragma unroll
      for (const uint32_t key : loaded) visit(key, members(key < keys, key >> shift));
    }
  };
  int count = 0;
  for_keys([&](uint32_t, uint32_t own) { count += __popc(own); });

  int end = count;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, end, distance);
    if (lane >= distance) end += earlier;
  }
  int next = end - count;
  for_keys([&](uint32_t key, uint32_t own) {
    const uint32_t before = __shfl_sync(kWholeWarp, own, key >> shift) & ((1u << lane) - 1);
    const int place = __shfl_sync(kWholeWarp, next, key >> shift) + __popc(before);
    if (key < keys) ordered[place] = key;
    next += __popc(own);
  });
  for (int place = __shfl_sync(kWholeWarp, end, 31) + lane; place < a.size; place += 32) {
    ordered[place] = -1;
  }
}

}  // namespace c128::attention::order

// The forward pass: a persistent block on each SM, with four warpgroups.
//
//   loader    streams each tile's q, then its key blocks, through one ring
//   scorer    holds q in registers, and turns a key block into softmax weights
//   mixers    two, each adding weights · keys into half of the output's channels
//
// The output's accumulators fill half of the SM's registers, so there is room for one tile only.
// The roles overlap tiles instead: the scorer starts the next while the mixers write this one.
#pragma once

#include <cfloat>

#include "attention/hopper/query.cuh"

#ifndef F_HANDOVER
#define F_HANDOVER 6
#endif
#ifndef F_PREFETCH
#define F_PREFETCH 1
#endif

namespace c128::attention::forward {

constexpr int kKeys = 64;
constexpr int kThreads = 4 * kWarpgroup;
constexpr int kMixedChannels = kChannels / 2;
constexpr int kMixerWarps = 8;

using Map = RowMap<kKeys, kChunks>;
constexpr int kChunkBytes = kKeys * kLineBytes;
constexpr int kSlots = 192 * 1024 / Map::kBytes;

// A block's weights are handed over this far into the next block's logits. The mixers' products
// then run during the scorer's softmax, when the tensor cores would otherwise stand idle.
constexpr int kHandoverStep = kChannels / 16 * F_HANDOVER / 8;

struct Arguments {
  Map q, kv, entries;
  Problem problem;
  const Element* q_rows;
  Element* out;
  float* lse;
};

struct Shared {
  uint8_t slots[kSlots][Map::kBytes];
  uint8_t weights[2][kKeys * kLineBytes];
  Query::Parking parking;
  // With each block of weights: what to multiply the sum so far by, and after the last, the result.
  float2 rescale[2][kTileRows / 2], normalise[2][kTileRows / 2];
  Ring<kSlots, Map::kBytes> slot_ring;
  Ring<2, kKeys * kLineBytes> weight_ring;

  __device__ uint32_t slot(uint32_t step) { return shared_address(slots) + slot_ring.offset(step); }
  __device__ uint32_t weight(uint32_t step) { return shared_address(weights) + weight_ring.offset(step); }
};

__device__ inline void load(const Arguments& a, Shared& shared) {
  const Problem& p = a.problem;
  uint32_t step = 0;
  const auto push = [&](const Map& map, int row, int count) {
    map.load(shared.slot(step), shared.slot_ring.expect(step), row, 0, count);
    ++step;
  };
  p.tiles.for_each_of_block([&](const Tile& tile, int index) {
    p.rope.prefetch(tile, p.geometry);
    push(a.q, tile.row, tile.rows);
    const int blocks = tile.keys.blocks<kKeys>();
    for (int i = 0; i < blocks; ++i) {
      if (F_PREFETCH && i == max(0, blocks - 3)) {
        const Tile next = p.tiles.following(index);
        if (next.rows > 0) prefetch_to_l2(a.q_rows + int64_t(next.row) * kChannels, next.rows * kChannels * 2);
      }
      const KeyBlock block = tile.keys.block<kKeys>(i);
      push(block.of_entries ? a.entries : a.kv, tile.keys.row(block), block.count);
    }
  });
}

// A block that is at most half full takes half the work.
template <class Body>
__device__ void with_width(int count, Body body) {
  if (count > kKeys / 2) {
    body.template operator()<kKeys>();
  } else {
    body.template operator()<kKeys / 2>();
  }
}

// The running softmax of a thread's two rows, in base 2.
struct Softmax {
  float top[2] = {-FLT_MAX, -FLT_MAX};  // finite, so that a block that a row does not see adds 0
  float sum[2] = {};                    // of this thread's columns

  // Turns logits into weights, and returns the factor that the earlier ones shrink by.
  template <int kCount>
  __device__ float2 add(float (&x)[kCount]) {
    float raised[2] = {top[0], top[1]}, shrink[2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) raised[row_half(i)] = fmaxf(raised[row_half(i)], x[i]);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      raised[h] = row_max(raised[h]);
      shrink[h] = fast_exp2(top[h] - raised[h]);
      top[h] = raised[h];
      sum[h] *= shrink[h];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum[row_half(i)] += x[i] = fast_exp2(x[i] - top[row_half(i)]);
    return {shrink[0], shrink[1]};
  }

  // Adds the sink, which may be infinite. Returns the factor that normalises the weights.
  __device__ float finish(int h, float sink, float& lse) const {
    const float keys_top = top[h] / kLog2e;
    const bool sink_leads = sink > keys_top;
    const float gap = fast_exp2(-fabsf(sink - keys_top) * kLog2e);
    const float of_keys = sink_leads ? gap : 1, of_sink = sink_leads ? 1 : gap;
    const float total = row_sum(sum[h]) * of_keys + of_sink;
    lse = (sink_leads ? sink : keys_top) + __logf(total);
    return __fdividef(of_keys, total);
  }
};

__device__ inline void score(const Arguments& a, Shared& shared) {
  const Problem& p = a.problem;
  uint32_t slot_step = 0, weight_step = 0;
  p.tiles.for_each_of_block([&](const Tile& tile, int) {
    const Angles angles(p.rope, tile, p.geometry);
    shared.slot_ring.wait_full(slot_step);
    Query q(shared.slot(slot_step) + 16 * warp_in_group() * kLineBytes, kChunkBytes, angles, p.norm, shared.parking);
    shared.slot_ring.empty(slot_step++).arrive(kMixerWarps / 4);

    Softmax softmax;
    const auto weigh = [&]<int kWidth>(const KeyBlock& block, bool first) {
      float x[kWidth / 2] = {};
      const AlongSum keys(shared.slot(slot_step), kChunkBytes);
      shared.slot_ring.wait_full(slot_step++);
      wgmma_begin(q.pairs);
#pragma unroll
      for (int k = 0; k < kChannels / 16; ++k) {
        if (k == kHandoverStep) shared.weight_ring.full(weight_step - 1).arrive(1, !first);
        q.dot(x, keys, k);
      }
      wgmma_commit();
      wgmma_wait(x);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) x[i] *= q.factor[row_half(i)] * (p.scale * kLog2e);
      hide<kWidth>(x, -INFINITY, tile, block, p.geometry);
      const float2 shrink = softmax.add(x);
      shared.weight_ring.wait_empty(weight_step);
      store_weights<kWidth>(shared.weight(weight_step), x);
      shared.rescale[weight_step++ % 2][thread_in_group() / 4] = shrink;
      fence_async();
    };
    const int blocks = tile.keys.blocks<kKeys>();
    for (int i = 0; i < blocks; ++i) {
      const KeyBlock block = tile.keys.block<kKeys>(i);
      with_width(block.count, [&]<int kWidth>() { weigh.template operator()<kWidth>(block, i == 0); });
    }

    float factor[2], lse[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) factor[h] = softmax.finish(h, p.sink_of(tile.row + tile_row(h)), lse[h]);
    shared.normalise[(weight_step - 1) % 2][thread_in_group() / 4] = {factor[0], factor[1]};
    __syncwarp();
    shared.weight_ring.full(weight_step - 1).arrive();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (lane() % 4 == 0 && tile_row(h) < tile.rows) a.lse[tile.row + tile_row(h)] = lse[h];
    }
  });
}

template <int kCount>
__device__ void scale_rows(float (&x)[kCount], float2 by) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) x[i] *= row_half(i) ? by.y : by.x;
}

__device__ inline void mix(const Arguments& a, Shared& shared, int warp) {
  const Problem& p = a.problem;
  const int half = warp / 4;
  uint32_t slot_step = 0, weight_step = 0;
  p.tiles.for_each_of_block([&](const Tile& tile, int) {
    float sum[kMixedChannels / 2] = {};
    float2 normalise = {};
    ++slot_step;  // q's
    const int blocks = tile.keys.blocks<kKeys>();
    for (int i = 0; i < blocks; ++i, ++slot_step, ++weight_step) {
      const int count = tile.keys.block<kKeys>(i).count;
      const AcrossSum weights(shared.weight(weight_step), 0);
      const AcrossSum keys(shared.slot(slot_step) + half * Map::kBytes / 2, kChunkBytes);
      shared.weight_ring.wait_full(weight_step);
      const float2 shrink = shared.rescale[weight_step % 2][thread_in_group() / 4];
      if (i > 0 && __any_sync(kWholeWarp, shrink.x != 1 || shrink.y != 1)) scale_rows(sum, shrink);
      normalise = shared.normalise[weight_step % 2][thread_in_group() / 4];
      with_width(count, [&]<int kWidth>() {
        wgmma_begin(sum);
#pragma unroll
        for (int k = 0; k < kWidth / 16; ++k) add_weighted(sum, weights, keys, k);
        wgmma_commit();
        wgmma_wait(sum);
      });
      shared.slot_ring.empty(slot_step).arrive();
      shared.weight_ring.empty(weight_step).arrive();
    }
    scale_rows(sum, normalise);
    write_rows(a.out, sum, tile, half, [&](float* last_chunk) {
      p.rope.undo(last_chunk, tile, p.geometry);
    });
  });
}

__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Arguments a) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.slot_ring.init(1, kMixerWarps);
    shared.weight_ring.init(4, kMixerWarps);
  }
  fence_async();
  __syncthreads();

  const int warp = warp_in_block();
  if (warp < kMixerWarps) {
    grow_registers<160>();
    mix(a, shared, warp);
  } else if (warp < kMixerWarps + 4) {
    grow_registers<168>();
    score(a, shared);
  } else {
    shrink_registers<24>();
    if (warp == kMixerWarps + 4 && elect_one()) load(a, shared);
  }
}

}  // namespace c128::attention::forward

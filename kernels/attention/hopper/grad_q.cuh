// The gradient of q and of the sink, and the factors from which the keys' gradient is summed.
//
// The roles are the forward's. The scorer also multiplies grad_out, which stays in shared memory,
// by the keys, and the mixers add grad_logits · keys. Two more steps run on the tensor cores by
// treating a tile's rows as keys:
//
//   before the keys   grad_out · out, row by row, is the diagonal of grad_out · outᵀ
//   after the keys    the norm removes a multiple of each row of q: a diagonal matrix times q
#pragma once

#include "attention/hopper/query.cuh"
#include "attention/hopper/scratch.cuh"

#ifndef B_HANDOVER
#define B_HANDOVER 6
#endif
#ifndef B_PREFETCH
#define B_PREFETCH 4
#endif

namespace c128::attention::grad_q {

constexpr int kKeys = 32;  // the scorer has registers for q and two products of this width
constexpr int kThreads = 4 * kWarpgroup;
constexpr int kMixedChannels = kChannels / 2;
constexpr int kMixerWarps = 8;
constexpr int kParts = kTileRows / kKeys;  // a tile's rows take this many slots

using Map = RowMap<kKeys, kChunks>;
using TileMap = RowMap<kTileRows, kChunks>;
constexpr int kChunkBytes = kKeys * kLineBytes;
constexpr int kTileChunkBytes = kTileRows * kLineBytes;
constexpr int kSlots = (192 * 1024 - TileMap::kBytes) / Map::kBytes;
constexpr int kFactorBytes = kKeys * kLineBytes;
constexpr int kHandoverStep = kChannels / 16 * B_HANDOVER / 8;  // as in the forward

struct Arguments {
  Map q, out, kv, entries;
  TileMap grad_out;
  Problem problem;
  Scratch scratch;
  const Element* streamed[3];  // the rows of grad_out, out and q
  const float* lse;
  const float* grad_lse;  // or null
  Element* grad_q;
  float* sink_terms;  // [N·H]: each row's part of the sink's gradient; or null
};

struct Shared {
  uint8_t slots[kSlots][Map::kBytes];
  uint8_t grad_out[TileMap::kBytes];
  uint8_t factors[2][kTerms][kFactorBytes];
  Query::Parking parking;
  Ring<kSlots, Map::kBytes> slot_ring;
  Ring<1, TileMap::kBytes> grad_out_ring;
  Ring<2, kTerms * kFactorBytes> factor_ring;

  __device__ uint32_t slot(uint32_t step) { return shared_address(slots) + slot_ring.offset(step); }
  __device__ uint32_t factor(uint32_t step, int term) {
    return shared_address(factors) + factor_ring.offset(step) + term * kFactorBytes;
  }
};

__device__ inline void load(const Arguments& a, Shared& shared) {
  const Problem& p = a.problem;
  uint32_t step = 0, tile_step = 0;
  const auto push = [&](const Map& map, int row, int count) {
    map.load(shared.slot(step), shared.slot_ring.expect(step), row, 0, count);
    ++step;
  };
  p.tiles.for_each_of_block([&](const Tile& tile, int index) {
    const auto push_rows = [&](const Map& map) {
      for (int first = 0; first < kTileRows; first += kKeys) push(map, tile.row + first, tile.rows - first);
    };
    p.rope.prefetch(tile, p.geometry);
    prefetch_line(a.lse + tile.row), prefetch_line(a.lse + tile.row + tile.rows - 1);
    a.grad_out.load(shared_address(shared.grad_out), shared.grad_out_ring.expect(tile_step++), tile.row, 0, tile.rows);
    push_rows(a.out);
    push_rows(a.q);
    const int blocks = tile.keys.blocks<kKeys>();
    for (int i = 0; i < blocks; ++i) {
#pragma unroll 1
      for (int which = 0; which < 3; ++which) {
        if (B_PREFETCH && i == min(blocks - 1, max(0, blocks - B_PREFETCH + which))) {
          const Tile next = p.tiles.following(index);
          if (next.rows > 0) prefetch_to_l2(a.streamed[which] + int64_t(next.row) * kChannels, next.rows * kChannels * 2);
        }
      }
      const KeyBlock block = tile.keys.block<kKeys>(i);
      push(block.of_entries ? a.entries : a.kv, tile.keys.row(block), block.count);
    }
    if (p.norm.enabled) push_rows(a.q);
  });
}

// Tells which elements of a product with one part of the tile's rows lie on the diagonal.
struct Diagonal {
  __device__ explicit Diagonal(int part) : offset(tile_row(0) - first_column() - part * kKeys) {}
  __device__ bool has(int i) const { return column(i) - 8 * row_half(i) == offset; }

  int offset;
};

class Scorer {
 public:
  __device__ Scorer(const Arguments& a, Shared& shared) : a(a), p(a.problem), shared(shared) {}

  __device__ void run() {
    p.tiles.for_each_of_block([&](const Tile& tile, int index) {
      const Angles angles(p.rope, tile, p.geometry);
      Rows rows = read_rows(tile);
      rotate_grad_out(index, angles);
      Query q = read_query(tile, index, angles);
      const int blocks = tile.keys.blocks<kKeys>();
      for (int i = 0; i < blocks; ++i) weigh(tile, i, i == blocks - 1, q, rows);
      shared.factor_ring.full(factor_step - 1).arrive();
      if (p.norm.enabled) project(q, rows);
    });
  }

 private:
  struct Rows {
    float lse[2];           // in base 2
    float shift[2];         // grad_out · out − grad_lse
    float along_q[2] = {};  // this thread's part of q · its gradient, before the norm's own
  };

  __device__ Rows read_rows(const Tile& tile) {
    float lse[2], grad_lse[2], sink[2], dot[2] = {};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = tile.row + min(tile_row(h), tile.rows - 1);
      lse[h] = a.lse[row];
      grad_lse[h] = a.grad_lse ? a.grad_lse[row] : 0;
      sink[h] = p.sink_of(row);
    }
    shared.grad_out_ring.wait_full(tile_step);
#pragma unroll
    for (int part = 0; part < kParts; ++part, ++slot_step) {
      float x[kKeys / 2] = {};
      const AlongSum out(shared.slot(slot_step), kChunkBytes);
      shared.slot_ring.wait_full(slot_step);
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < kChannels / 16; ++k) wgmma<Element, kKeys>(x, grad_out(), out, k, k > 0);
      wgmma_commit();
      wgmma_wait(x);
      shared.slot_ring.empty(slot_step).arrive(kMixerWarps / 4);
      const Diagonal diagonal(part);
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if (diagonal.has(i)) dot[row_half(i)] = x[i];
      }
    }
    Rows rows;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      rows.lse[h] = lse[h] * kLog2e;
      rows.shift[h] = row_sum(dot[h]) - grad_lse[h];
      const float sink_weight = sink[h] >= lse[h] ? 1 : fast_exp2((sink[h] - lse[h]) * kLog2e);
      if (a.sink_terms && lane() % 4 == 0 && tile_row(h) < tile.rows) {
        a.sink_terms[tile.row + tile_row(h)] = -sink_weight * rows.shift[h];
      }
    }
    return rows;
  }

  __device__ void rotate_grad_out(int index, const Angles& angles) {
    const uint32_t lines = shared_address(shared.grad_out) + (kChunks - 1) * kTileChunkBytes +
                           16 * warp_in_group() * kLineBytes;
    uint32_t pairs[kChunkPairs];
    load_chunk(pairs, lines);
    angles.apply(pairs);
    store_chunk(lines, pairs);
    fence_async();
    keep_rotated(index, kOfValue, pairs);
  }

  __device__ Query read_query(const Tile& tile, int index, const Angles& angles) {
    const int first_row = 16 * warp_in_group();
    for (int part = 0; part < kParts; ++part) shared.slot_ring.wait_full(slot_step + part);
    Query q(shared.slot(slot_step + first_row / kKeys) + first_row % kKeys * kLineBytes, kChunkBytes, angles, p.norm, shared.parking);
    for (int part = 0; part < kParts; ++part) shared.slot_ring.empty(slot_step++).arrive(kMixerWarps / 4);
    keep_rotated(index, kOfKey, q.last_chunk());
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (tile_row(h) >= tile.rows) q.factor[h] = 0;  // an eps of 0 makes it infinite there
    }
    return q;
  }

  __device__ void keep_rotated(int index, int term, const uint32_t* pairs) {
    const int line = Scratch::rotated_line(index - p.tiles.begin, term);
    write_chunk<kChunk>(a.scratch.rotated + int64_t(line) * kChunk, kTileRows, [&](int i) { return pairs[i]; });
  }

  // The scale and the norm's factor go into grad_logits, so both products take q as it is stored.
  __device__ void weigh(const Tile& tile, int number, bool last, Query& q, Rows& rows) {
    float x[kKeys / 2] = {}, grad[kKeys / 2] = {};
    const AlongSum keys(shared.slot(slot_step), kChunkBytes);
    shared.slot_ring.wait_full(slot_step++);
    wgmma_begin(q.pairs);
#pragma unroll
    for (int k = 0; k < kChannels / 16; ++k) {
      if (k == kHandoverStep) shared.factor_ring.full(factor_step - 1).arrive(1, number > 0);
      q.dot(x, keys, k);
      wgmma<Element, kKeys>(grad, grad_out(), keys, k, k > 0);
    }
    wgmma_commit();
    wgmma_wait(x, grad);
    shared.grad_out_ring.empty(tile_step).arrive(1, last);
    tile_step += last;

    const KeyBlock block = tile.keys.block<kKeys>(number);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Columns seen = tile.visible(tile_row(h), block, p.geometry).from(first_column());
      const float scale = q.factor[h] * p.scale;
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if (row_half(i) != h) continue;
        const float dot = x[i];
        x[i] = seen.has(column(i)) ? fast_exp2(dot * (scale * kLog2e) - rows.lse[h]) : 0;
        grad[i] = x[i] * scale * (grad[i] - rows.shift[h]);
        rows.along_q[h] += grad[i] * dot;
      }
    }
    shared.factor_ring.wait_empty(factor_step);
    store_weights<kKeys>(shared.factor(factor_step, kOfKey), grad);
    store_weights<kKeys>(shared.factor(factor_step++, kOfValue), x);
    fence_async();
  }

  __device__ void project(const Query& q, const Rows& rows) {
    float multiple[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) multiple[h] = -row_sum(rows.along_q[h]) / kChannels * q.factor[h] * q.factor[h];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Diagonal diagonal(part);
      float weights[kKeys / 2];
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) weights[i] = diagonal.has(i) ? multiple[row_half(i)] : 0;
      shared.factor_ring.wait_empty(factor_step);
      store_weights<kKeys>(shared.factor(factor_step, kOfKey), weights);
      fence_async();
      shared.slot_ring.wait_full(slot_step++);
      shared.factor_ring.full(factor_step++).arrive();
    }
  }

  __device__ AlongSum grad_out() const { return {shared_address(shared.grad_out), kTileChunkBytes}; }

  const Arguments& a;
  const Problem& p;
  Shared& shared;
  uint32_t slot_step = 0, factor_step = 0, tile_step = 0;
};

__device__ inline void mix(const Arguments& a, Shared& shared, int warp) {
  const Problem& p = a.problem;
  const int half = warp / 4;
  uint32_t slot_step = 0, factor_step = 0;
  p.tiles.for_each_of_block([&](const Tile& tile, int index) {
    float sum[kMixedChannels / 2] = {};
    const auto add_block = [&](auto meanwhile) {
      const AcrossSum weights(shared.factor(factor_step, kOfKey), 0);
      const AcrossSum keys(shared.slot(slot_step) + half * Map::kBytes / 2, kChunkBytes);
      shared.factor_ring.wait_full(factor_step);
      wgmma_begin(sum);
#pragma unroll
      for (int k = 0; k < kKeys / 16; ++k) add_weighted(sum, weights, keys, k);
      wgmma_commit();
      meanwhile();
      wgmma_wait(sum);
      shared.slot_ring.empty(slot_step++).arrive();
      shared.factor_ring.empty(factor_step++).arrive();
    };

    slot_step += 2 * kParts;  // out's and q's
    const int blocks = tile.keys.blocks<kKeys>();
    for (int i = 0; i < blocks; ++i) {
      // Each mixer keeps one term's factor.
      add_block([&] {
        const KeyBlock block = tile.keys.block<kKeys>(i);
        const int first = a.scratch.factor_line(index - p.tiles.begin, half, block.of_entries) + block.first;
#pragma unroll
        for (int k = 0; k < kKeys / 16; ++k) {
          const int line = 16 * k + thread_in_group() / 8, piece = lane() % 8;
          const uint4 values = load_shared(shared.factor(factor_step, half) + swizzled(line, piece));
          if (line < block.count) store_global(a.scratch.factors + int64_t(first + line) * kTileRows + piece * 8, values);
        }
        __syncwarp();
      });
    }
    if (half == 1) p.rope.undo(sum + kMixedChannels / 2 - 2 * kChunkPairs, tile, p.geometry);
    for (int part = 0; p.norm.enabled && part < kParts; ++part) add_block([] {});
    write_rows(a.grad_q, sum, tile, half, [](float*) {});
  });
}

__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Arguments a) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.slot_ring.init(1, kMixerWarps);
    shared.grad_out_ring.init(1, 4);
    shared.factor_ring.init(4, kMixerWarps);
  }
  fence_async();
  __syncthreads();

  const int warp = warp_in_block();
  if (warp < kMixerWarps) {
    grow_registers<160>();
    mix(a, shared, warp);
  } else if (warp < kMixerWarps + 4) {
    grow_registers<168>();
    Scorer(a, shared).run();
  } else {
    shrink_registers<24>();
    if (warp == kMixerWarps + 4 && elect_one()) load(a, shared);
  }
}

}  // namespace c128::attention::grad_q

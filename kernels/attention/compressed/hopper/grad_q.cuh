// The gradient of q and of the sink, and the factors from which the keys' gradient is summed.
//
// `roles.cuh` describes the block that runs it. Here the scorer also multiplies grad_out, which
// stays in shared memory, by the keys, and the mixers' weights are the logits' gradient. The scale
// and the norm's factor go into that gradient, so every product takes q without its norm.
#pragma once

#include "attention/compressed/hopper/scratch.cuh"
#include "attention/shared/hopper/gather.cuh"
#include "attention/shared/hopper/roles.cuh"
#include "attention/shared/hopper/softmax.cuh"

namespace c128::attention {

// Tells which elements of a 64 × 64 accumulator lie on its diagonal.
struct Diagonal {
  __device__ bool has(int e) const { return column(e) - 8 * row_half(e) == offset; }

  int offset = tile_row(0) - first_column();
};

struct GradQ {
  static constexpr int kKeys = 32;  // the scorer has registers for q and two products of this width
  static constexpr int kProducers = kListed ? 2 : 1;
  static constexpr int kFactorBytes = kKeys * kLineBytes;
  using Map = RowMap<kKeys, kChunks>;
  using HalfMap = RowMap<kTileRows, kChunks / 2>;  // half a tile's channels fill a slot too
  using TileMap = RowMap<kTileRows, kChunks>;
  static constexpr int kSlots = (kRingBytes - TileMap::kBytes) / Map::kBytes;

  struct Arguments {
    HalfMap q, out;
    Map keys[2];  // kv, then the entries
    Matrix entries;
    TileMap grad_out;
    RowMap<kKeys, 1> factors;
    Params params;
    Scratch scratch;
    const Element* prefetched[3];  // the rows of q, grad_out and out
    const float* lse;
    const float* grad_lse;  // or null
    Element* grad_q;
    float* sink_terms;  // [N·H]: each row's part of the sink's gradient; or null
  };

  struct Shared {
    Stages<kSlots, Map::kBytes> slots;
    Stages<1, TileMap::kBytes> grad_out;
    Stages<2, kTerms * kFactorBytes> factors;
    Query::SharedChunks shared_q;
    TileScheduler<> scheduler;
    KeyMask key_mask[kSlots];
    decltype(slots)::Ring slot_ring;
    decltype(grad_out)::Ring grad_out_ring;
    decltype(factors)::Ring factor_ring;

    __device__ void init() {
      scheduler.init(kPvWarps + kQkWarps + kProducers + 1);
      slot_ring.init(kProducers, kPvWarps);
      grad_out_ring.init(1, kQkWarps);
      factor_ring.init(kQkWarps, kPvWarps + 1);
    }
  };
  static_assert(kTerms * kFactorBytes >= Accumulator::kStagingBytes);

  struct Rows {
    float scale[2];         // from dots to logits
    float lse[2];           // in base 2
    float scaled_shift[2];  // scale · (grad_out · out − grad_lse)
  };

  const Arguments& a;
  const Params& p;
  Shared& shared;
  uint32_t slot_step = 0, factor_step = 0;

  __device__ void schedule() const {
    shared.scheduler.schedule(p.tiles, [&](const Tile& tile) {
      prefetch_angles(p.rope, tile, p.geometry);
      const int row = tile.row + min(2 * lane(), tile.rows - 1);
      prefetch_to_l1(a.lse + row);
      if (a.grad_lse) prefetch_to_l1(a.grad_lse + row);
    });
  }

  __device__ void load(const Tile& tile, uint32_t tile_step, int producer) {
    ListedEntries<kKeys, kProducers> listed(tile, p.geometry, producer);
    if (producer == 0) {
      a.grad_out.load<Use::kLast>(shared.grad_out[0], shared.grad_out_ring.expect(tile_step),
                                  tile.row, 0, tile.rows);
    }
    load_rows<Use::kShared>(a.q, tile, producer);
    load_rows<Use::kLast>(a.out, tile, producer);
    const int blocks = tile.keys.blocks<kKeys>();
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, ++slot_step) {
      const KeyBlock block = tile.keys.block<kKeys>(i);
      const uint32_t slot = shared.slots[slot_step];
      if (tile.is_gathered(block)) {
        const int row = listed.next_row(block);
        shared.slot_ring.wait_empty(slot_step);
        listed.copy<kKeys>(a.entries, row, {slot, key_mask(), shared.slot_ring.full(slot_step)});
      } else {
        shared.slot_ring.feed(slot_step, producer, [&](Barrier& done) {
          a.keys[block.of_entries].load(slot, done, tile.keys.row(block), 0, block.count);
        });
      }
      // One a block, as the tile ends. Earlier, L2 would drop them again before their use.
#pragma unroll
      for (int which = 0; which < 3; ++which) {
        if (producer == 0 && i == max(0, blocks - 4 + which)) {
          prefetch_rows(a.prefetched[which], shared.scheduler.peek(tile_step + 1));
        }
      }
    }
    if (p.norm.enabled) load_rows<Use::kLast>(a.q, tile, producer);
  }

  template <Use kUse>
  __device__ void load_rows(const HalfMap& map, const Tile& tile, int producer) {
    for (int half = 0; half < 2; ++half, ++slot_step) {
      shared.slot_ring.feed(slot_step, producer, [&](Barrier& done) {
        map.load<kUse>(shared.slots[slot_step], done, tile.row, 0, tile.rows, half * kChunks / 2);
      });
    }
  }

  __device__ void run_qk(const Tile& tile, uint32_t tile_step, const WeightWriter& writer) {
    const Angles angles(p.rope, tile, p.geometry);
    Query q(take_rows(), angles, shared.shared_q);
    release_rows();
    keep_rotated(tile, kOfKey, q.rotated_chunk());
    shared.grad_out_ring.wait_full(tile_step);
    const Rows rows = read_rows(tile, q);
    float along_q[2] = {};  // this thread's part of q · its gradient, before the norm's own

    const Keys keys = tile.keys;
    const int blocks = keys.blocks<kKeys>();
    for (int i = 0; i < blocks; ++i, ++slot_step, ++factor_step) {
      float dots[kKeys / 2] = {}, grads[kKeys / 2] = {}, weights[kKeys / 2];
      const AlongSum key_block(shared.slots[slot_step], kKeys * kLineBytes);
      shared.slot_ring.wait_full(slot_step);
      if constexpr (kListed) fence_async();
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < kSteps; ++k) q.dot(dots, key_block, k);
      wgmma_commit();
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        wgmma<Element, kKeys>(grads, AlongSum(shared.grad_out[0], kTileRows * kLineBytes),
                              key_block.again(), k, k > 0);
      }
      wgmma_commit();
      // As in the forward, the mixers' products should queue behind these.
      shared.factor_ring.full(factor_step - 1).arrive(1, i > 0);
      const KeyBlock block = keys.block<kKeys>(i);
      const bool all_see = tile.all_see<kKeys>(block),
                 all_present = !tile.is_gathered(block) || key_mask().is_full<kKeys>();
      wgmma_wait<1>(dots);
#pragma unroll
      for (int e = 0; e < kKeys / 2; ++e) {
        weights[e] =
            fast_exp2(dots[e] * (rows.scale[row_half(e)] * kLog2e) - rows.lse[row_half(e)]);
      }
      if (!all_see) mask_unseen<kKeys>(weights, 0, tile, block, p.geometry);
      if (!all_present) key_mask().mask_absent<kKeys>(weights, 0);
      shared.factor_ring.wait_empty(factor_step);
      writer.store_all(factor(factor_step, kOfValue), weights);
      wait_for_stores();
      wgmma_wait(grads);
      shared.grad_out_ring.empty(tile_step).arrive(1, i == blocks - 1);
#pragma unroll
      for (int e = 0; e < kKeys / 2; ++e) {
        const int h = row_half(e);
        grads[e] = weights[e] * (grads[e] * rows.scale[h] - rows.scaled_shift[h]);
        along_q[h] += grads[e] * dots[e];
      }
      writer.store_all(factor(factor_step, kOfKey), grads);
      fence_async();
    }
    shared.factor_ring.full(factor_step - 1).arrive();
    project(rows, along_q, writer);
  }

  // The norm's gradient removes a multiple of each row of q. The mixers do that as one more
  // product, with q's rows as the keys and the multiples on the diagonal of the weights. Without
  // the norm they use this step only to stage their result.
  __device__ void project(const Rows& rows, const float (&along_q)[2], const WeightWriter& writer) {
    float multiple[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float norm = __fdividef(rows.scale[h], p.scale);
      multiple[h] = -row_sum(along_q[h]) / kChannels * norm * norm;
    }
    shared.factor_ring.wait_empty(factor_step);
    const Diagonal diagonal;
    float weights[kTileRows / 2];
#pragma unroll
    for (int e = 0; e < kTileRows / 2; ++e) {
      weights[e] = diagonal.has(e) ? multiple[row_half(e)] : 0;
    }
    writer.store_all(shared.factors[factor_step], weights);
    fence_async();
    if (p.norm.enabled) {
      take_rows();  // for the mixers, which wait on no slot themselves
      slot_step += 2;
    }
    shared.factor_ring.full(factor_step++).arrive();
  }

  __device__ void run_pv(const Tile& tile, uint32_t, Accumulator grad) {
    slot_step += 4;  // q's and out's
    const int blocks = tile.keys.blocks<kKeys>();
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, ++slot_step, ++factor_step) {
      shared.factor_ring.wait_full(factor_step);
      grad.start_on_slot<kKeys>(factor(factor_step, kOfKey), shared.slots[slot_step]);
      grad.wait();
      shared.slot_ring.empty(slot_step).arrive();
      shared.factor_ring.empty(factor_step).arrive();
    }
    grad.rotate_back(tile, p);
    shared.factor_ring.wait_full(factor_step);
    if (p.norm.enabled) {
      grad.start<kTileRows>(shared.factors[factor_step], shared.slots[slot_step + grad.half()]);
      grad.wait();
      shared.slot_ring.empty(slot_step + grad.half()).arrive(2);
      slot_step += 2;
    }
    Accumulator::wait_for_both();
    grad.write(a.grad_q, tile, shared.factors[factor_step]);
    shared.factor_ring.empty(factor_step++).arrive();
  }

  // A warp that stores the factors for the keys' gradient.
  __device__ void keep(const Tile& tile) {
    const int blocks = tile.keys.blocks<kKeys>();
#pragma unroll 1
    for (int i = 0; i <= blocks; ++i, ++factor_step) {
      const KeyBlock block = tile.keys.block<kKeys>(i);
      shared.factor_ring.wait_full(factor_step);
      for (int term = 0; term < kTerms && i < blocks; ++term) {
        a.factors.store(factor(factor_step, term),
                        a.scratch.factor_line(tile.number - p.tiles.begin, term, block.of_entries) +
                            block.first,
                        block.count);
      }
      wait_for_stores();
      shared.factor_ring.empty(factor_step).arrive();
    }
  }

  // Each row's grad_out · out is the diagonal of one more product. Then rotates grad_out in
  // place, and writes the sink's terms.
  __device__ Rows read_rows(const Tile& tile, Query& q) {
    float products[kTileRows / 2] = {};
    const TileRows out = take_rows();
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      const AlongSum right(out.chunk(k / 4), 0);
      const AlongSum left(shared.grad_out[0] + k / 4 * kTileChunkBytes, 0);
      wgmma<Element, kTileRows>(products, left, right, k % 4, k > 0);
    }
    wgmma_commit();
    const float2 norm = q.factors(p.norm);
    float lse[2], grad_lse[2], sink[2], dot[2] = {};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = tile.row + min(tile_row(h), tile.rows - 1);
      lse[h] = a.lse[row], grad_lse[h] = a.grad_lse ? a.grad_lse[row] : 0, sink[h] = p.sink_of(row);
    }
    wgmma_wait(products);
    release_rows();

    const Diagonal diagonal;
#pragma unroll
    for (int e = 0; e < kTileRows / 2; ++e) {
      dot[row_half(e)] = diagonal.has(e) ? products[e] : dot[row_half(e)];
    }
    pin(dot);
    const Angles angles(p.rope, tile, p.geometry);
    const uint32_t rotary = shared.grad_out[0] + (kChunks - 1) * kTileChunkBytes;
    angles.rotate(Chunk::load(rotary)).store(rotary);
    fence_async();
    keep_rotated(tile, kOfValue, rotary);

    const float shift[2] = {row_sum(dot[0]) - grad_lse[0], row_sum(dot[1]) - grad_lse[1]};
    Rows rows;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      // Rows past the tile's end get no weights. An eps of 0 makes their norm's factor infinite.
      const bool live = tile_row(h) < tile.rows;
      rows.scale[h] = live ? (h ? norm.y : norm.x) * p.scale : 0;
      rows.lse[h] = live ? lse[h] * kLog2e : INFINITY;
      rows.scaled_shift[h] = rows.scale[h] * shift[h];
      const float sink_weight = sink[h] >= lse[h] ? 1 : fast_exp2((sink[h] - lse[h]) * kLog2e);
      if (a.sink_terms && live) a.sink_terms[tile.row + tile_row(h)] = -sink_weight * shift[h];
    }
    return rows;
  }

  // The next two slots, once they are full.
  __device__ TileRows take_rows() const {
    for (int half = 0; half < 2; ++half) shared.slot_ring.wait_full(slot_step + half);
    return {shared.slots[slot_step], shared.slots[slot_step + 1]};
  }

  __device__ void release_rows() {
    for (int half = 0; half < 2; ++half) {
      shared.slot_ring.empty(slot_step++).arrive(kPvWarps / kQkWarps);
    }
  }

  __device__ KeyMask& key_mask() const { return shared.key_mask[slot_step % kSlots]; }

  __device__ uint32_t factor(uint32_t step, int term) const {
    return shared.factors[step] + term * kFactorBytes;
  }

  __device__ void keep_rotated(const Tile& tile, int term, uint32_t chunk) const {
    const int first_row = 16 * warp_in_group();
    store_bytes(a.scratch.rotated_chunk(tile.number - p.tiles.begin, term) + first_row * kChunk,
                chunk + first_row * kLineBytes, 16 * kLineBytes);
  }
};

}  // namespace c128::attention

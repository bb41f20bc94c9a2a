// The gradient of q and of the sink, and the factors from which the keys' gradient is summed.
//
// `roles.cuh` describes the block that runs it. Here the scorer also multiplies grad_out, which
// stays in shared memory, by the keys, and the mixers' weights are the logits' gradient. The scale
// and the norm's factor go into that gradient, so every product takes q without its norm.
#pragma once

#include "attention/hopper/roles.cuh"
#include "attention/hopper/scratch.cuh"

#ifndef B_HANDOVER
#define B_HANDOVER 8
#endif
#ifndef B_PREFETCH
#define B_PREFETCH 1
#endif

namespace c128::attention {

struct GradQ {
  static constexpr int kKeys = 32;  // the scorer has registers for q and two products of this width
  static constexpr int kParts = kTileRows / kKeys;  // a tile's rows take this many slots
  static constexpr int kFactorBytes = kKeys * kLineBytes;
  using Map = RowMap<kKeys, kChunks>;
  using TileMap = RowMap<kTileRows, kChunks>;

  struct Arguments {
    Map q, out, keys[2];  // kv, then the entries
    TileMap grad_out;
    RowMap<kKeys, 1> factors;
    Problem problem;
    Scratch scratch;
    const Element *q_rows, *out_rows, *grad_out_rows;
    const float* lse;
    const float* grad_lse;  // or null
    Element* grad_q;
    float* sink_terms;  // [N·H]: each row's part of the sink's gradient; or null
  };

  struct Shared {
    Stages<(kRingBytes - TileMap::kBytes) / Map::kBytes, Map::kBytes> slots;
    Stages<1, TileMap::kBytes> grad_out;
    Stages<2, kTerms * kFactorBytes> factors;
    Query::Parking parking;
    Deck deck;
    decltype(slots)::Ring slot_ring;
    decltype(grad_out)::Ring grad_out_ring;
    decltype(factors)::Ring factor_ring;

    __device__ void init() {
      deck.init(kMixerWarps + kScorerWarps + 2);
      slot_ring.init(1, kMixerWarps);
      grad_out_ring.init(1, kScorerWarps);
      factor_ring.init(kScorerWarps, kMixerWarps + 1);
    }
  };
  static_assert(kTerms * kFactorBytes >= Mix::kStagingBytes);

  struct Rows {
    float scale[2];         // from dots to logits
    float lse[2];           // in base 2
    float scaled_shift[2];  // scale · (grad_out · out − grad_lse)
  };

  const Arguments& a;
  const Problem& p;
  Shared& shared;
  uint32_t slot_step = 0, factor_step = 0;

  __device__ void prefetch(const Tile& tile) const {
    p.rope.prefetch(tile, p.geometry);
    const int row = tile.row + min(2 * lane(), tile.rows - 1);
    touch(a.lse + row);
    if (a.grad_lse) touch(a.grad_lse + row);
  }

  __device__ void load(const Tile& tile, uint32_t tile_step) {
    const auto push = [&]<Use kUse>(const Map& map, int row, int count) {
      map.load<kUse>(shared.slots[slot_step], shared.slot_ring.expect(slot_step), row, 0, count);
      ++slot_step;
    };
    const auto push_rows = [&]<Use kUse>(const Map& map) {
      for (int first = 0; first < kTileRows; first += kKeys) push.template operator()<kUse>(map, tile.row + first, tile.rows - first);
    };
    const auto push_grad_out = [&] { a.grad_out.load<Use::kLast>(shared.grad_out[0], shared.grad_out_ring.expect(tile_step), tile.row, 0, tile.rows); };
    if (p.norm.enabled) push_grad_out();
    push_rows.template operator()<Use::kShared>(a.q);
    if (!p.norm.enabled) push_grad_out();
    push_rows.template operator()<Use::kLast>(a.out);
    const int blocks = tile.keys.blocks<kKeys>();
#pragma unroll 1
    for (int i = 0; i < blocks; ++i) {
      const KeyBlock block = tile.keys.block<kKeys>(i);
      push.template operator()<Use::kShared>(a.keys[block.of_entries], tile.keys.row(block), block.count);
      if (B_PREFETCH && i == max(0, blocks - 1 - B_PREFETCH)) prefetch_rows(a.q_rows, shared.deck.peek(tile_step + 1));
      if (B_PREFETCH && i == max(0, blocks - B_PREFETCH)) prefetch_rows(a.grad_out_rows, shared.deck.peek(tile_step + 1));
      if (B_PREFETCH && i == min(blocks - 1, max(0, blocks + 1 - B_PREFETCH))) prefetch_rows(a.out_rows, shared.deck.peek(tile_step + 1));
    }
    if (p.norm.enabled) push_rows.template operator()<Use::kLast>(a.q);
  }

  __device__ void score(const Tile& tile, uint32_t tile_step, const WeightWriter& writer) {
    const Angles angles(p.rope, tile, p.geometry);
    Query q(take_rows(), angles, p.norm, shared.parking, [&] { release_rows(); });
    keep_rotated(tile, kOfKey, q.rotated_chunk());
    const Rows rows = read_rows(tile, tile_step, q);
    float along_q[2] = {};  // this thread's part of q · its gradient, before the norm's own

    const Keys keys = tile.keys;
    const int blocks = keys.blocks<kKeys>();
    for (int i = 0; i < blocks; ++i, ++slot_step, ++factor_step) {
      float dots[kKeys / 2] = {}, grads[kKeys / 2] = {}, weights[kKeys / 2];
      const AlongSum key_block(shared.slots[slot_step], kKeys * kLineBytes);
      shared.slot_ring.wait_full(slot_step);
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < kSteps; ++k) q.dot(dots, key_block, k);
      wgmma_commit();
      if (B_HANDOVER == 4) shared.factor_ring.full(factor_step - 1).arrive(1, i > 0);
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        wgmma<Element, kKeys>(grads, AlongSum(shared.grad_out[0], kTileRows * kLineBytes), key_block.again(), k, k > 0);
      }
      wgmma_commit();
      // As in the forward, the mixers' products should queue behind these.
      if (B_HANDOVER == 8) shared.factor_ring.full(factor_step - 1).arrive(1, i > 0);
      const KeyBlock block = keys.block<kKeys>(i);
      const bool all_see = tile.all_see<kKeys>(block);
      wgmma_wait<1>(dots);
#pragma unroll
      for (int e = 0; e < kKeys / 2; ++e) {
        weights[e] = fast_exp2(dots[e] * (rows.scale[row_half(e)] * kLog2e) - rows.lse[row_half(e)]);
      }
      if (B_HANDOVER == 9) shared.factor_ring.full(factor_step - 1).arrive(1, i > 0);
      if (!all_see) hide<kKeys>(weights, 0, tile, block, p.geometry);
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

  // The norm's gradient removes a multiple of each row of q. The mixers do that as one more product,
  // with q's rows as the keys and the multiples on the diagonal of the weights. Without the norm
  // they use this step only to stage their result.
  __device__ void project(const Rows& rows, const float (&along_q)[2], const WeightWriter& writer) {
    float multiple[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float norm = __fdividef(rows.scale[h], p.scale);
      multiple[h] = -row_sum(along_q[h]) / kChannels * norm * norm;
    }
    shared.factor_ring.wait_empty(factor_step);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int diagonal = tile_row(0) - first_column() - part * kKeys;
      float weights[kKeys / 2];
#pragma unroll
      for (int e = 0; e < kKeys / 2; ++e) weights[e] = column(e) - 8 * row_half(e) == diagonal ? multiple[row_half(e)] : 0;
      writer.store_all(factor(factor_step, part), weights);
    }
    fence_async();
    for (int part = 0; p.norm.enabled && part < kParts; ++part) shared.slot_ring.wait_full(slot_step++);
    shared.factor_ring.full(factor_step++).arrive();
  }

  __device__ void mix(const Tile& tile, Mix grad) {
    const auto add = [&](int term) {
      grad.start<kKeys>(factor(factor_step, term), shared.slots[slot_step]);
      grad.wait();
      shared.slot_ring.empty(slot_step++).arrive();
    };
    slot_step += 2 * kParts;  // q's and out's
    const int blocks = tile.keys.blocks<kKeys>();
    for (int i = 0; i < blocks; ++i, ++factor_step) {
      shared.factor_ring.wait_full(factor_step);
      add(kOfKey);
      shared.factor_ring.empty(factor_step).arrive();
    }
    grad.rotate_back(tile, p);
    shared.factor_ring.wait_full(factor_step);
    for (int part = 0; p.norm.enabled && part < kParts; ++part) add(part);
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
                        a.scratch.factor_line(tile.number - p.tiles.begin, term, block.of_entries) + block.first, block.count);
      }
      wait_for_stores();
      shared.factor_ring.empty(factor_step).arrive();
    }
  }

  // Also rotates grad_out in place, and writes the sink's terms.
  __device__ Rows read_rows(const Tile& tile, uint32_t tile_step, const Query& q) {
    float lse[2], grad_lse[2], sink[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = tile.row + min(tile_row(h), tile.rows - 1);
      lse[h] = a.lse[row], grad_lse[h] = a.grad_lse ? a.grad_lse[row] : 0, sink[h] = p.sink_of(row);
    }
    shared.grad_out_ring.wait_full(tile_step);
    const WarpRows<kTileRows> grad_out(shared.grad_out[0]);
    const WarpRows<kKeys> out = take_rows();
    RowDots dots;
    uint4 rotary[4];
#pragma unroll
    for (int k = 0; k < kSteps; ++k) dots.add(k, rotary[k % 4] = grad_out.load(k), out.load(k));
    float shifts[2] = {dots.share(0), dots.share(1)}, unused[2] = {};
    __syncwarp();
    release_rows();
    Angles(p.rope, tile, p.geometry).apply(rotary, unused);
    grad_out.store_chunk(rotary, kChunks - 1);
    fence_async();
    keep_rotated(tile, kOfValue, shared.grad_out[0] + (kChunks - 1) * Query::kChunkBytes);

    Rows rows;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const bool live = tile_row(h) < tile.rows;
      const float shift = row_sum(shifts[h]) - grad_lse[h];
      rows.scale[h] = live ? q.factor[h] * p.scale : 0;  // an eps of 0 makes the factor infinite
      rows.lse[h] = lse[h] * kLog2e;
      rows.scaled_shift[h] = rows.scale[h] * shift;
      const float sink_weight = sink[h] >= lse[h] ? 1 : fast_exp2((sink[h] - lse[h]) * kLog2e);
      if (a.sink_terms && live) a.sink_terms[tile.row + tile_row(h)] = -sink_weight * shift;
    }
    return rows;
  }

  // The scorer's share of the next kParts slots.
  __device__ WarpRows<kKeys> take_rows() const {
    for (int part = 0; part < kParts; ++part) shared.slot_ring.wait_full(slot_step + part);
    return WarpRows<kKeys>(shared.slots[slot_step + 16 * warp_in_group() / kKeys]);
  }

  __device__ void release_rows() {
    for (int part = 0; part < kParts; ++part) shared.slot_ring.empty(slot_step++).arrive(kMixerWarps / kScorerWarps);
  }

  __device__ uint32_t factor(uint32_t step, int term) const { return shared.factors[step] + term * kFactorBytes; }

  __device__ void keep_rotated(const Tile& tile, int term, uint32_t chunk) const {
    const int first_row = 16 * warp_in_group();
    store_bytes(a.scratch.rotated_chunk(tile.number - p.tiles.begin, term) + first_row * kChunk,
                chunk + first_row * kLineBytes, 16 * kLineBytes);
  }

};

}  // namespace c128::attention

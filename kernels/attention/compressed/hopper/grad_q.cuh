// The backward's first kernel where no entries are listed. It computes the gradients of q and of
// the sink, and the factors from which `grad_keys` sums that of the keys.
//
// `roles.cuh` describes the block that runs it. Here QK also multiplies grad_out, which stays in
// shared memory, by the keys, and the weights that it hands to PV are the logits' gradient.
#pragma once

#include "attention/shared/hopper/backward.cuh"
#include "attention/shared/hopper/mask.cuh"
#include "attention/shared/hopper/roles.cuh"

namespace c128::attention {

// Tells which elements of a 64 × 64 accumulator lie on its diagonal.
struct Diagonal {
  __device__ bool has(int e) const { return column(e) - 8 * row_half(e) == offset; }

  int offset = tile_row(0) - first_column();
};

struct GradQ {
  static constexpr int kKeys = 32;  // QK has registers for q and two products of this width
  static constexpr int kProducers = 1;
  static constexpr int kFactorBytes = kKeys * kLineBytes;
  using Map = RowMap<kKeys, kChunks>;
  using HalfMap = RowMap<kTileRows, kChunks / 2>;  // half a tile's channels fill a slot too
  using TileMap = RowMap<kTileRows, kChunks>;
  static constexpr int kSlots = (kRingBytes - TileMap::kBytes) / Map::kBytes;

  struct Arguments : BackwardArguments {
    HalfMap q, out;
    Map keys[2];  // kv, then the entries
    TileMap grad_out;
    RowMap<kKeys, 1> factors;
    Element* grad_q;
  };

  struct Shared {
    Stages<kSlots, Map::kBytes> slots;
    Stages<1, TileMap::kBytes> grad_out;
    Stages<2, kTerms * kFactorBytes> factors;
    Query::SharedChunks shared_q;
    TileScheduler<> scheduler;
    float2 gains[kTileRows / 2];  // of the rows that PV is about to write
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

  // A thread's two rows.
  struct Rows {
    RowLogits logits[2];
    float2 gain;
  };

  const Arguments& a;
  const Params& p;
  Shared& shared;
  uint32_t slot_step = 0, factor_step = 0;

  __device__ void schedule() const {
    shared.scheduler.schedule(p.tiles, [&](const Tile& tile) { a.prefetch(tile); });
  }

  __device__ void load(const Tile& tile, uint32_t tile_step, int) {
    a.grad_out.load<Use::kLast>(shared.grad_out[0], shared.grad_out_ring.expect(tile_step),
                                tile.row, 0, tile.rows);
    load_rows<Use::kShared>(a.q, tile);
    load_rows<Use::kLast>(a.out, tile);
    const int blocks = tile.keys.blocks<kKeys>();
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, ++slot_step) {
      const KeyBlock block = tile.keys.block<kKeys>(i);
      a.keys[block.of_entries].load(shared.slots[slot_step], shared.slot_ring.expect(slot_step),
                                    tile.keys.row(block), 0, block.count);
      // One with each block, as the tile ends. Earlier, L2 would drop them again before their use.
      int due = blocks - 4;
#pragma unroll
      for (const Element* rows : {a.q_rows, a.grad_out_rows, a.out_rows}) {
        if (i == max(0, due++)) prefetch_rows(rows, shared.scheduler.peek(tile_step + 1));
      }
    }
    if (p.norm.enabled) load_rows<Use::kLast>(a.q, tile);
  }

  template <Use kUse>
  __device__ void load_rows(const HalfMap& map, const Tile& tile) {
    for (int half = 0; half < 2; ++half, ++slot_step) {
      map.load<kUse>(shared.slots[slot_step], shared.slot_ring.expect(slot_step), tile.row, 0,
                     tile.rows, half * kChunks / 2);
    }
  }

  __device__ void run_qk(const Tile& tile, uint32_t tile_step, const WeightWriter& writer) {
    const Angles angles(p.rope, tile, p.geometry);
    const TileRows q_rows = take_rows();
    const float2 gain = kIsHalf && p.norm.enabled ? apply_gain(tile, q_rows) : float2{1, 1};
    Query q(q_rows, angles, shared.shared_q);
    release_rows();
    keep_changed(tile, kOfKey, kChunks - 1, q.rotated_chunk());
    shared.grad_out_ring.wait_full(tile_step);
    const Rows rows = read_rows(tile, q, gain);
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
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        wgmma<Element, kKeys>(grads, AlongSum(shared.grad_out[0], kTileRows * kLineBytes),
                              key_block.again(), k, k > 0);
      }
      wgmma_commit();
      // As in the forward, PV's products should queue behind these.
      shared.factor_ring.full(factor_step - 1).arrive(1, i > 0);
      const KeyBlock block = keys.block<kKeys>(i);
      const bool all_see = tile.all_see<kKeys>(block);
      wgmma_wait<1>(dots);
#pragma unroll
      for (int e = 0; e < kKeys / 2; ++e) weights[e] = rows.logits[row_half(e)].weight(dots[e]);
      if (!all_see) mask_unseen<kKeys>(weights, 0, tile, block, p.geometry);
      shared.factor_ring.wait_empty(factor_step);
      writer.store_all(factor(factor_step, kOfValue), weights);
      wait_for_stores();
      wgmma_wait(grads);
      shared.grad_out_ring.empty(tile_step).arrive(1, i == blocks - 1);
#pragma unroll
      for (int e = 0; e < kKeys / 2; ++e) {
        const int h = row_half(e);
        grads[e] = rows.logits[h].grad_dot(weights[e], grads[e]);
        along_q[h] += grads[e] * dots[e];
      }
      writer.store_all(factor(factor_step, kOfKey), grads);
      fence_async();
    }
    shared.factor_ring.full(factor_step - 1).arrive();
    project(rows, along_q, writer);
  }

  // The norm's gradient removes a multiple of each row of q. PV does that as one more
  // product, with q's rows as the keys and the multiples on the diagonal of the weights. Without
  // the norm it uses this step only to stage its result.
  __device__ void project(const Rows& rows, const float (&along_q)[2], const WeightWriter& writer) {
    float multiple[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float norm = __fdividef(rows.logits[h].scale, p.scale);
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
      const TileRows q = take_rows();  // for PV, which waits on no slot itself
      if constexpr (kIsHalf) {
        scale_rows(q, rows.gain);
        shared.gains[writer.row_pair] = rows.gain;
        __syncwarp();
      }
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
      if constexpr (kIsHalf) grad.scale(shared.gains[thread_in_group() / 4]);
      shared.slot_ring.empty(slot_step + grad.half()).arrive(2);
      slot_step += 2;
    }
    Accumulator::wait_for_both();
    grad.write(a.grad_q, tile, shared.factors[factor_step]);
    shared.factor_ring.empty(factor_step++).arrive();
  }

  // A warp that stores the factors for the keys' gradient.
  __device__ void store_factors(const Tile& tile) {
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
  __device__ Rows read_rows(const Tile& tile, Query& q, float2 gain) {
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
    const float2 norm = q.factors(p, gain);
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
    keep_changed(tile, kOfValue, kChunks - 1, rotary);

    const float delta[2] = {row_sum(dot[0]) - grad_lse[0], row_sum(dot[1]) - grad_lse[1]};
    Rows rows{.gain = gain};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      // Rows past the tile's end get no weights. An eps of 0 makes their norm's factor infinite.
      const bool live = tile_row(h) < tile.rows;
      rows.logits[h] = live ? RowLogits::of((h ? norm.y : norm.x) * p.scale, lse[h], delta[h])
                            : RowLogits::none();
      if (a.sink_terms && live)
        a.sink_terms[tile.row + tile_row(h)] = grad_sink(sink[h], lse[h], delta[h]);
    }
    return rows;
  }

  // Multiplies the warp's rows of q by their gains in place, and returns those.
  __device__ float2 apply_gain(const Tile& tile, const TileRows& q) const {
    float squares[2] = {};
#pragma unroll 2
    for (int number = 0; number < kChunks; ++number)
      Chunk::load(q.chunk(number)).add_squares(squares);
    const auto of_row = [&](int h) {
      return gain_of(p.norm.factor(row_sum(squares[h])), tile_row(h) < tile.rows);
    };
    const float2 gain{of_row(0), of_row(1)};
    scale_rows(q, gain);
#pragma unroll 1
    for (int number = 0; number < kChunks - 1; ++number)
      keep_changed(tile, kOfKey, number, q.chunk(number));
    wait_for_stores();
    return gain;
  }

  __device__ static void scale_rows(const TileRows& rows, float2 by_row) {
#pragma unroll 2
    for (int number = 0; number < kChunks; ++number) {
      Chunk chunk = Chunk::load(rows.chunk(number));
#pragma unroll
      for (int i = 0; i < Chunk::kPairs; ++i)
        chunk[i] = scale_pair(chunk[i], i % 2 ? by_row.y : by_row.x);
      chunk.store(rows.chunk(number));
    }
    fence_async();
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

  __device__ uint32_t factor(uint32_t step, int term) const {
    return shared.factors[step] + term * kFactorBytes;
  }

  // Stores the warp's rows of a chunk, if `grad_keys` cannot read them from the inputs.
  __device__ void keep_changed(const Tile& tile, int term, int number, uint32_t chunk) const {
    if (number < a.scratch.first_changed(term)) return;
    const int first_row = 16 * warp_in_group();
    Element* kept = a.scratch.changed_chunk(tile.number - p.tiles.begin, term, number);
    store_bytes(kept + first_row * kChunk, chunk + first_row * kLineBytes, 16 * kLineBytes);
  }
};

}  // namespace c128::attention

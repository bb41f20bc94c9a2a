// The forward pass. `roles.cuh` describes the block that runs it.
#pragma once

#include "attention/hopper/roles.cuh"
#include "attention/hopper/softmax.cuh"

#ifndef F_HANDOVER
#define F_HANDOVER 8
#endif
#ifndef F_PREFETCH
#define F_PREFETCH 3
#endif

namespace c128::attention {

struct Forward {
  static constexpr int kKeys = 64;
  using Map = RowMap<kKeys, kChunks>;
  using HalfMap = RowMap<kKeys / 2, kChunks>;

  struct Arguments {
    Map q, keys[2];  // kv, then the entries
    HalfMap half_keys[2];
    Problem problem;
    const Element* q_rows;
    Element* out;
    float* lse;
  };

  // What goes with a block of weights, for two rows. The last two are set with a tile's last block.
  struct Notes {
    float2 shrink, top, total;
  };

  struct Shared {
    Stages<kRingBytes / Map::kBytes, Map::kBytes> slots;
    Stages<2, kKeys * kLineBytes> weights;
    Query::Parking parking;
    Deck deck;
    Notes notes[2][kTileRows / 2];
    decltype(slots)::Ring slot_ring;
    decltype(weights)::Ring weight_ring;

    __device__ void init() {
      deck.init(kMixerWarps + kScorerWarps + 1);
      slot_ring.init(1, kMixerWarps);
      weight_ring.init(kScorerWarps, kMixerWarps);
    }
  };
  static_assert(kKeys * kLineBytes >= Mix::kStagingBytes);

  const Arguments& a;
  const Problem& p;
  Shared& shared;
  uint32_t slot_step = 0, weight_step = 0;

  __device__ void prefetch(const Tile& tile) const { p.rope.prefetch(tile, p.geometry); }

  __device__ void load(const Tile& tile, uint32_t tile_step) {
    a.q.load<Use::kLast>(shared.slots[slot_step], shared.slot_ring.expect(slot_step), tile.row, 0, tile.rows);
    ++slot_step;
    const Keys keys = tile.keys;
    const int blocks = keys.blocks<kKeys>();
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, ++slot_step) {
      if (F_PREFETCH && i == max(0, blocks - F_PREFETCH)) prefetch_rows(a.q_rows, shared.deck.peek(tile_step + 1));
      const KeyBlock block = keys.block<kKeys>(i);
      const auto push = [&](const auto& map) {
        map.load(shared.slots[slot_step], shared.slot_ring.expect(slot_step, map.kBytes), keys.row(block), 0, block.count);
      };
      block.count > kKeys / 2 ? push(a.keys[block.of_entries]) : push(a.half_keys[block.of_entries]);
    }
  }

  __device__ void score(const Tile& tile, uint32_t, const WeightWriter& writer) {
    const Angles angles(p.rope, tile, p.geometry);
    const float sinks[2] = {p.sink_of(tile.row + tile_row(0)), p.sink_of(tile.row + tile_row(1))};
    shared.slot_ring.wait_full(slot_step);
    Query q({shared.slots[slot_step], shared.slots[slot_step] + Map::kBytes / 2}, angles, shared.parking);
    shared.slot_ring.empty(slot_step++).arrive(kMixerWarps / kScorerWarps);
    Softmax softmax;
    for (int h = 0; h < 2; ++h) softmax.start(h, sinks[h]);

    const Keys keys = tile.keys;
    const int blocks = keys.blocks<kKeys>();
    for (int i = 0; i < blocks; ++i, ++slot_step, ++weight_step) {
      const KeyBlock block = keys.block<kKeys>(i);
      with_width(block, [&]<int kWidth>() {
        float dots[kWidth / 2] = {};
        shared.slot_ring.wait_full(slot_step);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < kSteps; ++k) {
          if (k == kSteps * F_HANDOVER / 8) shared.weight_ring.full(weight_step - 1).arrive(1, i > 0);
          q.dot(dots, AlongSum(shared.slots[slot_step], kWidth * kLineBytes), k);
        }
        wgmma_commit();
        // The block before is handed over only now, so that the mixers' products queue behind this
        // one and keep the tensor cores busy during the softmax.
        if (F_HANDOVER == 8) shared.weight_ring.full(weight_step - 1).arrive(1, i > 0);
        if (i == 0) softmax.set_scale(q.factors(p.norm), p.scale);
        shared.weight_ring.wait_empty(weight_step);
        const bool all_see = tile.all_see<kWidth>(block);
        wgmma_wait(dots);
        if (F_HANDOVER == 9) shared.weight_ring.full(weight_step - 1).arrive(1, i > 0);
        if (!all_see) hide<kWidth>(dots, -INFINITY, tile, block, p.geometry);
        Notes& note = shared.notes[weight_step % 2][writer.row_pair];
        note.shrink = softmax.add(dots, i == 0, [&](int k, const float* weights) {
          writer.store(shared.weights[weight_step], k, weights);
        });
        if (i == blocks - 1) note.top = {softmax.top[0], softmax.top[1]}, note.total = softmax.total();
        fence_async();
      });
    }
    shared.weight_ring.full(weight_step - 1).arrive();
  }

  __device__ void mix(const Tile& tile, Mix out) {
    ++slot_step;  // q's
    const Keys keys = tile.keys;
    const int blocks = keys.blocks<kKeys>();
    for (int i = 0; i < blocks; ++i, ++slot_step, ++weight_step) {
      const Notes& note = notes(weight_step);
      const KeyBlock block = keys.block<kKeys>(i);
      shared.weight_ring.wait_full(weight_step);
      const float2 shrink = note.shrink;
      if (i > 0 && __any_sync(kWholeWarp, shrink.x != 1 || shrink.y != 1)) out.scale(shrink);
      with_width(block, [&]<int kWidth>() {
        out.start_on_slot<kWidth>(shared.weights[weight_step], shared.slots[slot_step]);
        out.wait();
      });
      shared.slot_ring.empty(slot_step).arrive();
      shared.weight_ring.empty(weight_step).arrive(1, i < blocks - 1);
    }

    const Notes last = notes(weight_step - 1);
    out.scale({__fdividef(1, last.total.x), __fdividef(1, last.total.y)});
    out.rotate_back(tile, p);
    out.write(a.out, tile, shared.weights[weight_step - 1]);
    shared.weight_ring.empty(weight_step - 1).arrive();
    const int h = lane() % 4, row = tile_row(h);
    if (out.half() == 0 && h < 2 && row < tile.rows) {
      a.lse[tile.row + row] = ((h ? last.top.y : last.top.x) + __log2f(h ? last.total.y : last.total.x)) * (1 / kLog2e);
    }
  }

  __device__ Notes& notes(uint32_t step) const { return shared.notes[step % 2][thread_in_group() / 4]; }

  // A block that is at most half full takes half the work.
  template <class Body>
  __device__ static void with_width(const KeyBlock& block, Body body) {
    if (block.count > kKeys / 2) {
      body.template operator()<kKeys>();
    } else {
      body.template operator()<kKeys / 2>();
    }
  }
};

}  // namespace c128::attention

// The forward pass. `roles.cuh` describes the block that runs it.
#pragma once

#include "attention/hopper/roles.cuh"
#include "attention/hopper/softmax.cuh"

namespace c128::attention {

// Which slot each step takes. A tile's last slot also stages its result, and is free later than the
// next tile's q. So these two change places in the queue, which saves 12% at 8k.
template <int kSlots>
class SlotOrder {
 public:
  // As a step of a plain ring that has the same slot and phase.
  __device__ operator uint32_t() const { return front() + (phases_ >> front() & 1) * kSlots; }

  __device__ void operator++() {
    phases_ ^= 1 << front();
    queue_ = queue_ >> 4 | front() << kBack;
  }

  __device__ void pass_query(bool first_tile) {
    ++*this;
    const uint32_t differ = (queue_ >> kBack ^ queue_ >> (kBack - 4)) & 15;
    if (!first_tile) queue_ ^= differ * 17 << (kBack - 4);
  }

 private:
  __device__ uint32_t front() const { return queue_ & 15; }

  static constexpr int kBack = 4 * (kSlots - 1);
  uint32_t queue_ = 0x543210 & ((1 << 4 * kSlots) - 1);  // a hex digit each, the front lowest
  uint32_t phases_ = 0;                                  // a bit each
};

struct Forward {
  static constexpr int kKeys = 64;
  using Map = RowMap<kKeys, kChunks>;
  using HalfMap = RowMap<kKeys / 2, kChunks>;
  static constexpr int kSlots = std::min(6, kRingBytes / Map::kBytes);

  struct Arguments {
    Map q, keys[2];  // kv, then the entries
    HalfMap half_keys[2];
    Mix::WarpMap out;
    Problem problem;
    const Element* q_rows;
    float* lse;
  };

  // What goes with a block of weights, for two rows. The last two are set with a tile's last block.
  struct Notes {
    float2 shrink, top, total;
  };

  struct Shared {
    Stages<kSlots, Map::kBytes> slots;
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

  const Arguments& a;
  const Problem& p;
  Shared& shared;
  SlotOrder<kSlots> slot;
  uint32_t weight_step = 0;

  __device__ void prefetch(const Tile& tile) const { p.rope.prefetch(tile, p.geometry); }

  __device__ void load(const Tile& tile, uint32_t tile_step) {
    a.q.load<Use::kLast>(shared.slots[slot], shared.slot_ring.expect(slot), tile.row, 0, tile.rows);
    slot.pass_query(tile_step == 0);
    const Keys keys = tile.keys;
    const int blocks = keys.blocks<kKeys>();
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, ++slot) {
      if (i == max(0, blocks - 3)) prefetch_rows(a.q_rows, shared.deck.peek(tile_step + 1));
      const KeyBlock block = keys.block<kKeys>(i);
      const auto push = [&](const auto& map) {
        map.load(shared.slots[slot], shared.slot_ring.expect(slot, map.kBytes), keys.row(block), 0,
                 block.count);
      };
      block.count > kKeys / 2 ? push(a.keys[block.of_entries])
                              : push(a.half_keys[block.of_entries]);
    }
  }

  __device__ void score(const Tile& tile, uint32_t tile_step, const WeightWriter& writer) {
    const Angles angles(p.rope, tile, p.geometry);
    const float sinks[2] = {p.sink_of(tile.row + tile_row(0)), p.sink_of(tile.row + tile_row(1))};
    shared.slot_ring.wait_full(slot);
    Query q({shared.slots[slot], shared.slots[slot] + Map::kBytes / 2}, angles, shared.parking);
    shared.slot_ring.empty(slot).arrive(kMixerWarps / kScorerWarps);
    slot.pass_query(tile_step == 0);
    Softmax softmax;
    for (int h = 0; h < 2; ++h) softmax.start(h, sinks[h]);

    const Keys keys = tile.keys;
    const int blocks = keys.blocks<kKeys>();
    for (int i = 0; i < blocks; ++i, ++slot, ++weight_step) {
      const KeyBlock block = keys.block<kKeys>(i);
      with_width(block, [&]<int kWidth>() {
        float dots[kWidth / 2] = {};
        shared.slot_ring.wait_full(slot);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < kSteps; ++k) {
          q.dot(dots, AlongSum(shared.slots[slot], kWidth * kLineBytes), k);
        }
        wgmma_commit();
        // The block before is handed over only now, so that the mixers' products queue behind this
        // one and keep the tensor cores busy during the softmax.
        shared.weight_ring.full(weight_step - 1).arrive(1, i > 0);
        if (i == 0) softmax.set_scale(q.factors(p.norm), p.scale);
        shared.weight_ring.wait_empty(weight_step);
        const bool all_see = tile.all_see<kWidth>(block);
        wgmma_wait(dots);
        if (!all_see) hide<kWidth>(dots, -INFINITY, tile, block, p.geometry);
        Notes& note = shared.notes[weight_step % 2][writer.row_pair];
        note.shrink = softmax.add(dots, i == 0, [&](int k, const float* weights) {
          writer.store(shared.weights[weight_step], k, weights);
        });
        if (i == blocks - 1) {
          note.top = {softmax.top[0], softmax.top[1]};
          note.total = softmax.total();
        }
        fence_async();
      });
    }
    shared.weight_ring.full(weight_step - 1).arrive();
  }

  __device__ void mix(const Tile& tile, uint32_t tile_step, Mix out) {
    slot.pass_query(tile_step == 0);
    const Keys keys = tile.keys;
    const int blocks = keys.blocks<kKeys>();
    for (int i = 0;; ++i, ++slot) {
      const Notes& note = notes(weight_step);
      const KeyBlock block = keys.block<kKeys>(i);
      shared.weight_ring.wait_full(weight_step);
      const float2 shrink = note.shrink;
      if (i > 0 && __any_sync(kWholeWarp, shrink.x != 1 || shrink.y != 1)) out.scale(shrink);
      with_width(block, [&]<int kWidth>() {
        out.start_on_slot<kWidth>(shared.weights[weight_step], shared.slots[slot]);
        out.wait();
      });
      if (i == blocks - 1) break;
      shared.slot_ring.empty(slot).arrive();
      shared.weight_ring.empty(weight_step++).arrive();
    }

    const Notes last = notes(weight_step);
    Mix::wait_for_both();
    out.scale({__fdividef(1, last.total.x), __fdividef(1, last.total.y)});
    out.rotate_back(tile, p);
    out.start_write(a.out, tile, shared.slots[slot]);
    shared.weight_ring.empty(weight_step++).arrive();
    const int h = lane() % 4, row = tile_row(h);
    if (out.half() == 0 && h < 2 && row < tile.rows) {
      a.lse[tile.row + row] =
          ((h ? last.top.y : last.top.x) + __log2f(h ? last.total.y : last.total.x)) * (1 / kLog2e);
    }
    wait_for_stores();
    shared.slot_ring.empty(slot).arrive();
    ++slot;
  }

  __device__ Notes& notes(uint32_t step) const {
    return shared.notes[step % 2][thread_in_group() / 4];
  }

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

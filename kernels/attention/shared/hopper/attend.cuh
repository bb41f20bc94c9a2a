// The scorer and the mixers of the forward pass and of decoding, which differ in how their tiles
// and keys arrive. `roles.cuh` describes the block that runs them.
#pragma once

#include "attention/shared/hopper/gather.cuh"
#include "attention/shared/hopper/roles.cuh"
#include "attention/shared/hopper/softmax.cuh"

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

using SlotMap = RowMap<kTileRows, kChunks>;  // a tile of q, or a whole block of keys

// Where a tile's rows go.
struct Results {
  const Mix::WarpMap& out;
  float* lse;
  int row;
  Use use = Use::kLast;
};

// Unless `Refine` is void, the keys that the loaders bring are not ready for a product. The mixers,
// which mostly wait, then call Refine::apply(lines, width) on each block, two blocks ahead.
template <class PassArguments, class Work, int kLoaderWarps, class Refine = void>
struct Attend {
  using Arguments = PassArguments;
  static constexpr int kLoaders = kLoaderWarps;
  static constexpr bool kRefines = !std::is_void_v<Refine>;
  static constexpr int kKeys = 64;
  static constexpr int kSlots = std::min(6, kRingBytes / SlotMap::kBytes);

  // What goes with a block of weights, for two rows. The last two are set with a tile's last block.
  struct Notes {
    float2 shrink, top, total;
  };

  struct Shared {
    Stages<kSlots, SlotMap::kBytes> slots;
    Stages<2, kKeys * kLineBytes> weights;
    Query::Parking parking;
    Deck<Work> deck;
    Presence present[kSlots];
    Notes notes[2][kTileRows / 2];
    typename decltype(slots)::Ring slot_ring;
    Ring<2, 0> refined_ring;  // counts blocks as `weight_ring` does, and is never overrun
    typename decltype(weights)::Ring weight_ring;

    __device__ void init() {
      deck.init(kMixerWarps + kScorerWarps + kLoaders);
      slot_ring.init(kLoaders, kMixerWarps);
      weight_ring.init(kScorerWarps, kMixerWarps);
      if constexpr (kRefines) refined_ring.init(kMixerWarps, 1);
    }
  };

  const Arguments& a;
  const Problem& p;
  Shared& shared;
  SlotOrder<kSlots> slot;
  uint32_t weight_step = 0;

  __device__ void load_query(const Tile& tile, uint32_t tile_step, int loader) {
    shared.slot_ring.feed(slot, loader, [&](Barrier& done) {
      a.q.template load<Use::kLast>(shared.slots[slot], done, tile.row, 0, tile.rows);
    });
    slot.pass_query(tile_step == 0);
  }

  __device__ Destination destination() const {
    return {shared.slots[slot], shared.present[slot % kSlots], shared.slot_ring.full(slot)};
  }

  __device__ void score(const Work& tile, uint32_t tile_step, const WeightWriter& writer) {
    const Angles angles(p.rope, tile, p.geometry);
    const float sinks[2] = {p.sink_of(tile.row + tile_row(0)), p.sink_of(tile.row + tile_row(1))};
    shared.slot_ring.wait_full(slot);
    Query q({shared.slots[slot], shared.slots[slot] + SlotMap::kBytes / 2}, angles, shared.parking);
    shared.slot_ring.empty(slot).arrive(kMixerWarps / kScorerWarps);
    slot.pass_query(tile_step == 0);
    Softmax softmax;
    for (int h = 0; h < 2; ++h) softmax.start(h, tile.takes_sink() ? sinks[h] : -INFINITY);

    const Keys keys = tile.keys;
    const int blocks = keys.blocks<kKeys>();
    for (int i = 0; i < blocks; ++i, ++slot, ++weight_step) {
      const KeyBlock block = keys.block<kKeys>(i);
      with_width(block, [&]<int kWidth>() {
        float dots[kWidth / 2] = {};
        if constexpr (kRefines) {
          shared.refined_ring.wait_full(weight_step);
        } else {
          shared.slot_ring.wait_full(slot);
          if (tile.is_gathered(block)) fence_async();
        }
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
        const Presence& present = shared.present[slot % kSlots];
        const bool all_see = tile.template all_see<kWidth>(block),
                   all_present = !tile.is_gathered(block) || present.is_full<kWidth>();
        wgmma_wait(dots);
        if (!all_see) hide<kWidth>(dots, -INFINITY, tile, block, p.geometry);
        if (!all_present) present.hide_absent<kWidth>(dots, -INFINITY);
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

  __device__ void mix(const Work& tile, uint32_t tile_step, Mix out) {
    slot.pass_query(tile_step == 0);
    const Keys keys = tile.keys;
    const int blocks = keys.blocks<kKeys>();
    SlotOrder<kSlots> ahead = slot;
#pragma unroll 1
    for (int i = 0; kRefines && i < 2; ++i) refine(keys.block<kKeys>(i), ahead, weight_step + i);
    for (int i = 0;; ++i, ++slot) {
      const Notes& note = notes(weight_step);
      const KeyBlock block = keys.block<kKeys>(i);
      shared.weight_ring.wait_full(weight_step);
      const float2 shrink = note.shrink;
      if (i > 0 && __any_sync(kWholeWarp, shrink.x != 1 || shrink.y != 1)) out.scale(shrink);
      with_width(block, [&]<int kWidth>() {
        out.start_on_slot<kWidth>(shared.weights[weight_step], shared.slots[slot]);
        refine(keys.block<kKeys>(i + 2), ahead, weight_step + 2);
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
    const Results results = a.results_of(tile);
    out.start_write(results.out, results.row, tile.rows, shared.slots[slot], results.use);
    shared.weight_ring.empty(weight_step++).arrive();
    const int h = lane() % 4, row = tile_row(h);
    if (out.half() == 0 && h < 2 && row < tile.rows) {
      results.lse[results.row + row] =
          ((h ? last.top.y : last.top.x) + __log2f(h ? last.total.y : last.total.x)) * (1 / kLog2e);
    }
    wait_for_stores();
    shared.slot_ring.empty(slot).arrive();
    ++slot;
  }

  __device__ void refine(const KeyBlock& block, SlotOrder<kSlots>& own, uint32_t step) {
    if constexpr (kRefines) {
      if (block.count <= 0) return;
      shared.slot_ring.wait_empty(own);  // the mixers see no phase of q's, and must not be early
      shared.slot_ring.wait_full(own);
      Refine::apply(shared.slots[own], block.count > kKeys / 2 ? kKeys : kKeys / 2);
      fence_async();
      shared.refined_ring.full(step).arrive();
      ++own;
    }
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

// The QK and PV warpgroups of the forward pass and of decoding, which differ only in how their
// tiles and keys arrive. `roles.cuh` describes the block that runs them.
#pragma once

#include "attention/shared/hopper/gather.cuh"
#include "attention/shared/hopper/roles.cuh"
#include "attention/shared/hopper/softmax.cuh"

namespace c128::attention {

// The order in which the ring's slots are used. A tile's last slot also stages its result, so it is
// free later than the slot of the next tile's q. Swapping those two saves 12% at 8k.
template <int kSlots>
class SlotOrder {
 public:
  __device__ uint32_t front() const { return queue_ & 15; }
  __device__ operator Place<kSlots>() const { return {front(), phases_ >> front() & 1}; }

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
  static constexpr int kBack = 4 * (kSlots - 1);
  uint32_t queue_ = 0x543210 & ((1 << 4 * kSlots) - 1);  // a slot in each hex digit
  uint32_t phases_ = 0;                                  // a bit for each slot
};

using SlotMap = RowMap<kTileRows, kChunks>;  // a tile of q, or a whole block of keys

// Where a tile's rows go.
struct Results {
  const Accumulator::WarpMap& out;
  float* lse;
  int row;
  Use use = Use::kLast;
};

// PV is woken `kWakingSteps` before QK's product ends, since it takes a while to start.
//
// Unless `Dequantize` is void, the keys arrive quantized. The PV warpgroups have time to spare, so
// they call Dequantize::apply(lines, width) on each block, two blocks before its use.
template <class PassArguments, class Work, int kProducerWarps, int kWakingSteps,
          class Dequantize = void>
struct Attend {
  using Arguments = PassArguments;
  static constexpr int kProducers = kProducerWarps;
  static constexpr bool kDequantizes = !std::is_void_v<Dequantize>;
  // With their tails, only 48 keys fit a slot. Their weights lie behind them, which frees the room
  // for q's tail.
  static constexpr int kKeys = kHasTail ? 48 : 64, kFewKeys = 32;
  static constexpr int kSlots = std::min(6, kRingBytes / SlotMap::kBytes);

  // What QK hands to PV with a block of weights, for two rows. `max_logit` and `total` are set only
  // with a tile's last block.
  struct RowStats {
    float2 rescale, max_logit, total;
  };

  struct Shared {
    Stages<kSlots, SlotMap::kBytes> slots;
    Stages<2, kHasTail ? 0 : kKeys * kLineBytes> weights;
    Query::SharedChunks shared_q;
    TileScheduler<Work> scheduler;
    KeyMask key_mask[kSlots];
    RowStats row_stats[2][kTileRows / 2];
    typename decltype(slots)::Ring slot_ring;
    Ring<2, 0> dequantized_ring;  // `weight_ring` keeps it from being overrun
    typename decltype(weights)::Ring weight_ring;

    __device__ void init() {
      scheduler.init(kPvWarps + kQkWarps + kProducers);
      slot_ring.init(kProducers, kPvWarps);
      weight_ring.init(kQkWarps, kPvWarps);
      if constexpr (kDequantizes) dequantized_ring.init(kPvWarps, 1);
    }
  };

  const Arguments& a;
  const Params& p;
  Shared& shared;
  SlotOrder<kSlots> slot;
  uint32_t weight_step = 0;

  __device__ void load_query(const Tile& tile, uint32_t tile_step, int producer) {
    shared.slot_ring.feed(slot, producer, [&](Barrier& done) {
      a.q.template load<Use::kLast>(shared.slots[slot], done, tile.row, 0, tile.rows);
    });
    slot.pass_query(tile_step == 0);
  }

  __device__ Destination destination() const {
    return {shared.slots[slot], shared.key_mask[slot.front()], shared.slot_ring.full(slot)};
  }

  __device__ uint32_t weights() const {
    return kHasTail ? shared.slots[slot] + kKeyChunks * kKeys * kLineBytes
                    : shared.weights[weight_step];
  }

  // Computes the softmax weights of each block of keys, and hands them to PV.
  __device__ void run_qk(const Work& tile, uint32_t tile_step, const WeightWriter& writer) {
    const Angles angles(p.rope, tile, p.geometry);
    const float sinks[2] = {p.sink_of(tile.row + tile_row(0)), p.sink_of(tile.row + tile_row(1))};
    Chunk tail;  // a slot has no room for it
    if constexpr (kHasTail) tail = read_last_chunk(a.q_rows, tile);
    shared.slot_ring.wait_full(slot);
    Query q({shared.slots[slot], shared.slots[slot] + SlotMap::kBytes / 2}, angles,
            shared.shared_q);
    shared.slot_ring.empty(slot).arrive(kPvWarps / kQkWarps);
    slot.pass_query(tile_step == 0);
    if constexpr (kHasTail) q.set_tail(tail);
    Softmax softmax;
    for (int h = 0; h < 2; ++h) softmax.start(h, tile.takes_sink() ? sinks[h] : -INFINITY);

    const Keys keys = tile.keys;
    const int blocks = keys.blocks<kKeys>();
    for (int i = 0; i < blocks; ++i, ++slot, ++weight_step) {
      const KeyBlock block = keys.block<kKeys>(i);
      with_width(block, [&]<int kWidth>() {
        float dots[kWidth / 2] = {};
        if constexpr (kDequantizes) {
          shared.dequantized_ring.wait_full(weight_step);
        } else {
          shared.slot_ring.wait_full(slot);
          if (tile.is_gathered(block)) fence_async();
        }
        wgmma_begin();
        constexpr int kLastStep = kKeyChannels / 16 - 1;
#pragma unroll
        for (int k = 0; k <= kLastStep; ++k) {
          q.dot(dots, AlongSum(shared.slots[slot], kWidth * kLineBytes), k);
          if (k == kLastStep) wgmma_commit();
          // The previous block is handed over only now, so that PV's products queue behind this
          // one and keep the tensor cores busy during the softmax.
          if (k == kLastStep - kWakingSteps) hand_over(i > 0);
        }
        if (i == 0) softmax.set_scale(q.factors(p), p.scale);
        shared.weight_ring.wait_empty(weight_step);
        const KeyMask& key_mask = shared.key_mask[slot.front()];
        const bool all_see = tile.template all_see<kWidth>(block),
                   all_present = !tile.is_gathered(block) || key_mask.is_full<kWidth>();
        wgmma_wait(dots);
        if (!all_see) mask_unseen<kWidth>(dots, -INFINITY, tile, block, p.geometry);
        if (!all_present) key_mask.mask_absent<kWidth>(dots, -INFINITY);
        RowStats& stats = shared.row_stats[weight_step % 2][writer.row_pair];
        stats.rescale = softmax.add(
            dots, i == 0, [&](int k, const float* eight) { writer.store(weights(), k, eight); });
        if (i == blocks - 1) {
          stats.max_logit = {softmax.max_logit[0], softmax.max_logit[1]};
          stats.total = softmax.total();
        }
        if (kWindowed || i == blocks - 1) fence_async();  // or the next gathered block's will do
      });
    }
    hand_over(true);
  }

  __device__ void hand_over(bool enabled) const {
    shared.weight_ring.full(weight_step - 1).arrive(1, enabled);
  }

  // Adds weights · keys over the blocks, then normalizes and writes the result.
  __device__ void run_pv(const Work& tile, uint32_t tile_step, Accumulator out) {
    slot.pass_query(tile_step == 0);
    const Keys keys = tile.keys;
    const int blocks = keys.blocks<kKeys>();
    SlotOrder<kSlots> ahead = slot;
#pragma unroll 1
    for (int i = 0; kDequantizes && i < 2; ++i)
      dequantize(keys.block<kKeys>(i), ahead, weight_step + i);
    for (int i = 0;; ++i, ++slot) {
      const RowStats& stats = row_stats(weight_step);
      const KeyBlock block = keys.block<kKeys>(i);
      shared.weight_ring.wait_full(weight_step);
      const float2 rescale = stats.rescale;
      if (i > 0 && __any_sync(kWholeWarp, rescale.x != 1 || rescale.y != 1)) out.scale(rescale);
      with_width(block, [&]<int kWidth>() {
        out.start_on_slot<kWidth>(weights(), shared.slots[slot]);
        dequantize(keys.block<kKeys>(i + 2), ahead, weight_step + 2);
        out.wait();
      });
      if (i == blocks - 1) break;
      shared.slot_ring.empty(slot).arrive();
      shared.weight_ring.empty(weight_step++).arrive();
    }

    const RowStats last = row_stats(weight_step);
    Accumulator::wait_for_both();
    out.scale({__fdividef(1, last.total.x), __fdividef(1, last.total.y)});
    out.rotate_back(tile, p);
    const Results results = a.results_of(tile);
    out.start_write(results.out, results.row, tile.rows, shared.slots[slot], results.use);
    shared.weight_ring.empty(weight_step++).arrive();
    const int h = lane() % 4, row = tile_row(h);
    if (out.half() == 0 && h < 2 && row < tile.rows) {
      const float largest = h ? last.max_logit.y : last.max_logit.x;
      float base = largest * (1 / kLog2e);
      if (fabsf(largest) > 64) {  // base 2 would visibly round a sink this large
        const float sink = p.sink_of(tile.row + row);
        if (largest == fmaxf(sink * kLog2e, -FLT_MAX)) base = sink;
      }
      results.lse[results.row + row] = base + __logf(h ? last.total.y : last.total.x);
    }
    wait_for_stores();
    shared.slot_ring.empty(slot).arrive();
    ++slot;
  }

  __device__ void dequantize(const KeyBlock& block, SlotOrder<kSlots>& own, uint32_t step) {
    if constexpr (kDequantizes) {
      if (block.count <= 0) return;
      shared.slot_ring.wait_empty(own);  // PV skips q's phases, so it could be one early
      shared.slot_ring.wait_full(own);
      Dequantize::apply(shared.slots[own], block.count > kFewKeys ? kKeys : kFewKeys);
      fence_async();
      shared.dequantized_ring.full(step).arrive();
      ++own;
    }
  }

  __device__ RowStats& row_stats(uint32_t step) const {
    return shared.row_stats[step % 2][thread_in_group() / 4];
  }

  // A block with few keys takes less work.
  template <class Body>
  __device__ static void with_width(const KeyBlock& block, Body body) {
    if (block.count > kFewKeys) {
      body.template operator()<kKeys>();
    } else {
      body.template operator()<kFewKeys>();
    }
  }
};

}  // namespace c128::attention

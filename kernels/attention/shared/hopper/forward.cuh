// The forward pass: planned tiles, whose keys are ranges of rows or listed entries.
#pragma once

#include "attention/shared/hopper/attend.cuh"

namespace c128::attention {

struct ForwardArguments {
  using HalfMap = RowMap<kTileRows / 2, kChunks>;

  SlotMap q, keys[2];  // kv, then the entries
  HalfMap half_keys[2];
  Accumulator::WarpMap out;
  Params params;
  Matrix entries;
  const Element* q_rows;
  float* lse;

  __device__ Results results_of(const Tile& tile) const { return {out, lse, tile.row}; }
};

struct Forward
    : Attend<ForwardArguments, Tile, kListed ? 3 : 1, /*kWakingSteps=*/kChannels == 512 ? 8 : 0> {
  __device__ void schedule() const {
    shared.scheduler.schedule</*kLongEntries=*/1024>(p.tiles, [&](const Tile& tile) {
      prefetch_lists(tile, p.geometry);
      prefetch_angles(p.rope, tile, p.geometry);
    });
  }

  __device__ void load(const Tile& tile, uint32_t tile_step, int producer) {
    ListedEntries<kKeys, kProducers> listed(tile, p.geometry, producer);
    load_query(tile, tile_step, producer);
    const Keys keys = tile.keys;
    const int blocks = keys.blocks<kKeys>();
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, ++slot) {
      if (producer == 0 && i == max(0, blocks - 3)) {
        prefetch_rows<kKeyChannels>(a.q_rows, shared.scheduler.peek(tile_step + 1));
      }
      const KeyBlock block = keys.block<kKeys>(i);
      if (tile.is_gathered(block)) {
        const int row = listed.next_row(block, [&] { shared.slot_ring.wait_empty(slot); });
        with_width(block, [&]<int kWidth>() {
          constexpr int kBatch = kWidth % (2 * 8 * kProducers) == 0 ? 2 : 1;
          listed.copy<kWidth, kBatch>(a.entries, row, destination());
        });
      } else if (block.count > kFewKeys) {
        load_range(a.keys[block.of_entries], keys.row(block), block.count, producer);
      } else {
        load_range(a.half_keys[block.of_entries], keys.row(block), block.count, producer);
      }
    }
  }

  template <class Map>
  __device__ void load_range(const Map& map, int row, int count, int producer) {
    const auto load = [&](Barrier& done) { map.load(shared.slots[slot], done, row, 0, count); };
    shared.slot_ring.feed(slot, producer, load, Map::kBytes);
  }
};

}  // namespace c128::attention

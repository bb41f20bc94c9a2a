// The backward's first kernel where entries are listed. It computes the gradients of q, of the sink
// and of the entries, and the factors from which `grad_keys` sums that of the window.
//
// Any tile may list any entry, so the entries' gradient takes atomic additions, and those take
// longer than all the products. This kernel therefore runs them side by side. One warp-specialized
// block stays on each SM until no tile is left:
//
//   scheduler   a warp that fetches the block's tiles ahead of the others
//   producers   two warps that load the keys
//   mover       a warp that loads q and grad_out, and stores the window's factors and grad_q
//   consumers   two warpgroups that compute the factors and grad_q
//   scatterer   a warpgroup that multiplies the factors by q and grad_out, and adds the result to
//               the entries' gradient
#pragma once

#include "attention/shared/hopper/grad_listed/consumer.cuh"
#include "attention/shared/hopper/grad_listed/pace.cuh"

namespace c128::attention::grad_listed {

struct Producer : Role {
  int number;

  __device__ void run(const Tile& tile, uint32_t) {
    ListedEntries<kKeys, kProducers> listed(tile, p.geometry, number);
    if (number == 0) pace::start(tile, p);
    const Keys keys = keys_of(tile);
    const int blocks = keys.blocks<kKeys>();
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, ++factor_step) {
      const KeyBlock block = block_at(keys, i);
      if (block.of_entries) {
        gather(listed, block);
      } else {
        load_window(keys.row(block), block.count);
      }
    }
    // The result's slots are handed over empty.
#pragma unroll 1
    for (int slice = 0; slice < kSlices; ++slice, ++slot_step) {
      shared.slot_ring.wait_empty(slot_step);
      shared.slot_ring.full(slot_step).arrive();
    }
  }

  // Takes all slices at once, since each shuffle and each new address waits behind the additions.
  // The first slot's barrier stands for them all.
  __device__ void gather(ListedEntries<kKeys, kProducers>& listed, const KeyBlock& block) {
    const int row = listed.next_row(block, [&] {
      for (int slice = 0; slice < kSlices; ++slice) {
        shared.slot_ring.wait_empty(slot_step + slice);
        if (slice > 0) shared.slot_ring.full(slot_step + slice).arrive();
      }
    });
    listed.copy<kKeys, 2>(a.entries, row,
                          {shared.slots[slot_step], key_mask(), shared.slot_ring.full(slot_step)});
    slot_step += kSlices;
  }

  __device__ void load_window(int row, int count) {
#pragma unroll 1
    for (int slice = 0; slice < kSlices; ++slice, ++slot_step) {
      shared.slot_ring.feed(slot_step, number, [&](Barrier& done) {
        a.kv.load(shared.slots[slot_step], done, row, 0, count, slice * kSliceChunks);
      });
    }
  }
};

struct Mover : Role {
  __device__ void run(const Tile& tile, uint32_t tile_step) {
    kWindowed ? run_with_window(tile, tile_step) : run_without_window(tile, tile_step);
  }

  // The scatterer needs the rows until after the result is written, so the next wait in L2.
  __device__ void run_without_window(const Tile& tile, uint32_t tile_step) {
    prefetch_rows<kKeyChannels>(a.q_rows, tile);
    prefetch_rows(a.grad_out_rows, tile), prefetch_rows(a.out_rows, tile);
    load_rows(tile, tile_step, kOfValue), load_rows(tile, tile_step, kOfKey);
    slot_step += kSlices * keys_of(tile).blocks<kKeys>();
    store_result(tile);
  }

  __device__ void run_with_window(const Tile& tile, uint32_t tile_step) {
    if (tile_step == 0) load_rows(tile, tile_step, kOfValue);
    if (tile_step == 0 || p.normalizes()) load_rows(tile, tile_step, kOfKey);
    store_factors(tile);
    // The next rows arrive while the result is written, unless the norm's derivative needs q.
    if (const Tile& next = shared.scheduler.peek(tile_step + 1); next.rows > 0) {
      load_rows(next, tile_step + 1, kOfValue);
      if (!p.normalizes()) load_rows(next, tile_step + 1, kOfKey);
    }
    store_result(tile);
  }

  __device__ void load_rows(const Tile& tile, uint32_t tile_step, int term) const {
    const bool has_tail = kHasTail && term == kOfKey;
    Barrier& done = shared.row_ring.expect(kTerms * tile_step + term,
                                           QueryRows::kTermBytes + has_tail * ChunkMap::kBytes);
    if (has_tail) a.q_tail.load<Use::kLast>(q_tail(), done, tile.row, 0, tile.rows, kChunks);
#pragma unroll 1
    for (int group = 0; group < QueryRows::kGroups; ++group) {
      const int first = group * QueryRows::kGroupRows;
      a.right[term].load<Use::kLast>(shared.rows.group(group, term), done, tile.row + first, 0,
                                     tile.rows - first);
    }
  }

  __device__ void store_factors(const Tile& tile) {
    const Keys keys = keys_of(tile);
    const int blocks = keys.blocks<kKeys>();
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, slot_step += kSlices, ++factor_step) {
      const KeyBlock block = block_at(keys, i);
      shared.factor_ring.wait_full(factor_step);
      for (int term = 0; term < kTerms && !block.of_entries; ++term) {
        const int line = a.scratch.factor_line(tile.number - p.tiles.begin, term, false);
        a.factors.store(factors(term), line + block.first, block.count);
      }
      wait_for_stores();
      shared.factor_ring.empty(factor_step).arrive();
    }
  }

  __device__ void store_result(const Tile& tile) {
#pragma unroll 1
    for (int slice = 0; slice < kSlices; slice += 2, slot_step += 2, ++result_step) {
      shared.result_ring.wait_full(result_step);
      for (int i = 0; i < 2; ++i) {
        a.grad_q.store(shared.slots[slot_step + i], tile.row, tile.rows,
                       (slice + i) * kSliceChunks);
      }
      wait_for_stores<1>();
      shared.slot_ring.empty(slot_step).arrive(kConsumerWarps / 2);
      wait_for_stores();
      shared.slot_ring.empty(slot_step + 1).arrive(kConsumerWarps / 2);
      shared.result_ring.empty(result_step).arrive();
    }
  }
};

struct Scatterer : Role {
  __device__ void run(const Tile& tile, uint32_t) {
    const Keys keys = keys_of(tile);
    const int blocks = keys.blocks<kKeys>();
    int next = tile.listed(own_key(), p.geometry);  // a load waits behind the additions before it
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, ++factor_step) {
      const KeyBlock block = block_at(keys, i);
      if (block.of_entries) {
        const int row = tile.listed_row(block.first + own_key(), next, p.geometry);
        next = tile.listed(block.first + kKeys + own_key(), p.geometry);
        shared.factor_ring.wait_full(factor_step);
        const bool is_full = all_in_group<kWarpgroup>(row >= 0);
        scatter::with_mode(a.entry_sums, row, is_full, [&](auto add) { multiply(add); });
        __syncwarp();  // or the loop's counters leave the uniform registers, and spill
      } else {
        shared.factor_ring.wait_full(factor_step);
        shared.factor_ring.empty(factor_step).arrive();
        for (int term = 0; term < kTerms; ++term) release_rows(term, block.first == 0);
      }
    }
    if constexpr (!kWindowed) release_rows(kOfValue), release_rows(kOfKey);
  }

  __device__ static int own_key() { return 16 * warp_in_group() + lane() % 16; }

  // Hands each part of the keys' gradient to `add`, while the next is multiplied. The factors are
  // read into registers once, since shared memory is nearly saturated.
  template <class Add>
  __device__ void multiply(Add add) const {
    constexpr int kWidth = scatter::kWidth, kParts = kKeyChannels / kWidth;
    const uint32_t thread = thread_in_block();
    const Chunk left[kTerms] = {Chunk::load(factors(kOfKey), thread),
                                Chunk::load(factors(kOfValue), thread)};
    float values[2][kWidth / 2];
    const auto start = [&](int part) {
      const auto add_term = [&](int term, auto right) {
#pragma unroll
        for (int k = 0; k < kTileRows / 16; ++k) {
          wgmma<Element, kWidth>(values[part % 2], left[term].steps[k], right, k, term + k > 0);
        }
      };
      wgmma_begin(values[part % 2]);
      if (const int channel = part * kWidth; channel < kChannels) {
        add_term(kOfKey, shared.rows.of_term(kOfKey).after_columns(channel));
        add_term(kOfValue, shared.rows.of_term(kOfValue).after_columns(channel));
      } else {
        add_term(kOfKey, AcrossSum(q_tail(), 0).after_columns(channel - kChannels));
      }
      wgmma_commit();
    };
    start(0);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      wgmma_wait(values[part % 2]);
      if (part + 1 < kParts) start(part + 1);
      // Either way the consumers can be one block ahead.
      if (part == (kFactorStages > 1 ? kParts - 1 : 0))
        shared.factor_ring.empty(factor_step).arrive();
      add(values[part % 2], part * kWidth);
    }
  }
};

__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Arguments a) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.init();
  fence_async();
  __syncthreads();

  const Role start{a, a.params, shared};
  const auto play = [&](auto role) {
    shared.scheduler.for_each([&](const Tile& tile, uint32_t step) { role.run(tile, step); });
  };
  // The budgets add up to the SM's registers. ptxas needs 26 beside a warpgroup's accumulators.
  const int warp = warp_in_block(), spare = warp - kConsumerWarps - kScatterWarps;
  if (warp < kConsumerWarps) {
    grow_registers<192>();
    play(Consumer{start, warp});
  } else if (spare < 0) {
    shrink_registers<104>();
    play(Scatterer{start});
  } else {
    shrink_registers<24>();
    if (spare < kProducers) {
      play(Producer{start, spare});
    } else if (spare == kProducers) {
      play(Mover{start});
    } else {
      shared.scheduler.schedule(a.params.tiles, [&](const Tile& tile) { a.prefetch(tile); });
    }
  }
}

// Adds the gradient of the entries that these tiles list, of `entry_rows` in all.
inline void run(const Stream& stream, Arguments a, const Tiles& tiles, int entry_rows) {
  a.params.tiles = tiles;
  const unsigned blocks = std::min(tiles.count(), stream.multiprocessors());
  scatter::run(stream, a.entry_sums, entry_rows, [&] {
    stream.clear(&tiles.progress->started);
    stream.launch(kernel, {blocks, kThreads, sizeof(Shared)}, a);
  });
}

}  // namespace c128::attention::grad_listed

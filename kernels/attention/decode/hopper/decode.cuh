// Decode attention: the forward's QK and PV warpgroups, on work items whose keys lie in pages.
#pragma once

#include "attention/decode/hopper/pool.cuh"
#include "attention/decode/hopper/splits.cuh"
#include "attention/shared/hopper/attend.cuh"

namespace c128::attention::decode {

struct DecodeArguments {
  SlotMap q;
  Accumulator::WarpMap out[2];  // the op's output, then the partial results
  float* lse[2];
  Params params;
  Step step;
  Pool pools[2];  // the window's, then the entries'
  PageMap entry_pages;
  const int32_t* pages;
  Divisor ring;
  const Element* q_rows;

  __device__ Results results_of(const WorkItem& item) const {
    if (item.part < 0) return {out[0], lse[0], item.row};
    return {out[1], lse[1], item.part * kTileRows, Use::kShared};
  }
};

struct Decode : Attend<DecodeArguments, WorkItem, kProducers, /*kWakingSteps=*/0,
                       std::conditional_t<kFp8, DequantizeBlock, void>> {
  // Prefetches what the block needs first, such as the table for the scheduler.
  __device__ static void begin(const Arguments& a) {
    if (threadIdx.x == 32)
      a.q.prefetch(), a.out[0].prefetch(), a.out[1].prefetch(), a.entry_pages.prefetch();
    if (threadIdx.x == 64 && blockIdx.x * a.step.token_tiles.value < a.step.tiles) {
      const int token_size = a.params.geometry.heads.value * kChannels;  // whichever block takes it
      prefetch_bytes(a.q_rows + int64_t(blockIdx.x) * token_size, token_size * sizeof(Element));
    }
    await_earlier_kernels();
    admit_next_kernel();
    if (threadIdx.x < a.step.table.size) prefetch_to_l1(&a.step.table.rows[threadIdx.x].position);
  }

  __device__ void schedule() const {
    a.step.schedule(shared.scheduler, p.geometry,
                    [&](const WorkItem& item) { prefetch_angles(p.rope, item, p.geometry); });
  }

  __device__ void load(const WorkItem& item, uint32_t tile_step, int producer) {
    const PoolReader reader(producer);
    load_query(item, tile_step, producer);
    const int blocks = item.keys.blocks<kKeys>();
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, ++slot) {
      const KeyBlock block = item.keys.block<kKeys>(i);
      const Pool& pool = a.pools[block.of_entries];
      const int row = row_of(item, block, reader.key());
      if (i > 1 || tile_step > 0) pool.prefetch(row);  // while the slot is still in use
      shared.slot_ring.wait_empty(slot);
      if (PageMap::kServes && is_page(item, block)) {
        reader.read_page(pool, a.entry_pages, row, destination());
      } else {
        with_width(block, [&]<int kWidth>() { reader.read<kWidth>(pool, row, destination()); });
      }
      if (producer == 0 && i == max(0, blocks - 2))
        prefetch_rows(a.q_rows, shared.scheduler.peek(tile_step + 1));
    }
  }

  __device__ bool is_page(const WorkItem& item, const KeyBlock& block) const {
    return block.of_entries && block.count == kPageRows && !p.geometry.lists &&
           item.first_entry_row % kPageRows == 0;
  }

  // A key's row in its pool, or -1.
  __device__ int row_of(const WorkItem& item, const KeyBlock& block, int key) const {
    int number = item.keys.row(block) + key;
    if (key >= block.count || number < (block.of_entries ? 0 : item.first_seen)) return -1;
    if (!block.of_entries) return item.ring_row + number - number / a.ring * a.ring.value;
    if (const Geometry& geometry = p.geometry; geometry.lists) {
      const int token = item.token(0, geometry);
      number = geometry.lists[int64_t(token) * geometry.list_size.value + number];
      if (unsigned(number) >= item.entries_of(token, geometry)) return -1;
    }
    const unsigned row = item.first_entry_row + number;
    return a.pages[row / kPageRows] * kPageRows + row % kPageRows;
  }
};

}  // namespace c128::attention::decode

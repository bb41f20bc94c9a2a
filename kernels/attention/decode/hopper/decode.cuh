// Decode attention: the forward's scorer and mixers, on pieces whose keys lie in pages.
#pragma once

#include "attention/shared/hopper/attend.cuh"
#include "attention/decode/hopper/pieces.cuh"
#include "attention/decode/hopper/pool.cuh"

namespace c128::attention::decode {

struct DecodeArguments {
  SlotMap q;
  Mix::WarpMap out[2];  // the op's, then the parts'
  float* lse[2];
  Problem problem;
  Step step;
  Pool pools[2];  // the window's, then the entries'
  PageMap entry_pages;
  const int32_t* pages;
  Divisor ring;
  const Element* q_rows;

  __device__ Results results_of(const Piece& piece) const {
    if (piece.part < 0) return {out[0], lse[0], piece.row};
    return {out[1], lse[1], piece.part * kTileRows, Use::kShared};
  }
};

struct Decode
    : Attend<DecodeArguments, Piece, kLoaders, std::conditional_t<kFp8, WidenBlock, void>> {
  // The whole block brings the table into L1 at once, for the dealer.
  __device__ static void begin(const Arguments& a) {
    if (threadIdx.x == 32)
      a.q.prefetch(), a.out[0].prefetch(), a.out[1].prefetch(), a.entry_pages.prefetch();
    if (threadIdx.x == 64 && blockIdx.x * a.step.token_tiles.value < a.step.tiles) {
      const int token_size =
          a.problem.geometry.heads.value * kChannels;  // whichever block takes it
      prefetch_bytes(a.q_rows + int64_t(blockIdx.x) * token_size, token_size * sizeof(Element));
    }
    await_earlier_kernels();
    admit_next_kernel();
    if (threadIdx.x < a.step.table.size) touch(&a.step.table.rows[threadIdx.x].position);
  }

  __device__ void deal() const {
    a.step.deal(shared.deck, p.geometry,
                [&](const Piece& piece) { p.rope.prefetch(piece, p.geometry); });
  }

  __device__ void load(const Piece& piece, uint32_t tile_step, int loader) {
    const PoolReader reader(loader);
    load_query(piece, tile_step, loader);
    const int blocks = piece.keys.blocks<kKeys>();
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, ++slot) {
      const KeyBlock block = piece.keys.block<kKeys>(i);
      const Pool& pool = a.pools[block.of_entries];
      const int row = row_of(piece, block, reader.key());
      if (i > 1 || tile_step > 0) pool.prefetch(row);  // as the slot is still in use
      shared.slot_ring.wait_empty(slot);
      if (PageMap::kServes && is_page(piece, block)) {
        reader.read_page(pool, a.entry_pages, row, destination());
      } else {
        with_width(block, [&]<int kWidth>() { reader.read<kWidth>(pool, row, destination()); });
      }
      if (loader == 0 && i == max(0, blocks - 2))
        prefetch_rows(a.q_rows, shared.deck.peek(tile_step + 1));
    }
  }

  __device__ bool is_page(const Piece& piece, const KeyBlock& block) const {
    return block.of_entries && block.count == kPageRows && !p.geometry.lists &&
           piece.first_entry_row % kPageRows == 0;
  }

  // A key's row in its pool, or -1.
  __device__ int row_of(const Piece& piece, const KeyBlock& block, int key) const {
    if (key >= block.count) return -1;
    int number = piece.keys.row(block) + key;
    if (!block.of_entries) return piece.ring_row + number - number / a.ring * a.ring.value;
    if (const Geometry& geometry = p.geometry; geometry.lists) {
      const int token = piece.token(0, geometry);
      number = geometry.lists[int64_t(token) * geometry.list_size.value + number];
      if (unsigned(number) >= piece.entries_of(token, geometry)) return -1;
    }
    const unsigned row = piece.first_entry_row + number;
    return a.pages[row / kPageRows] * kPageRows + row % kPageRows;
  }
};

}  // namespace c128::attention::decode

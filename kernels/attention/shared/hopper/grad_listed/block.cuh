// What the warps of `grad_listed`'s block share: its arguments, its shared memory and its barriers.
#pragma once

#include "attention/shared/hopper/gather.cuh"
#include "attention/shared/hopper/grad_listed/query_rows.cuh"
#include "attention/shared/hopper/scheduler.cuh"
#include "common/sm90/scatter_add.cuh"

namespace c128::attention::grad_listed {

constexpr int kConsumerWarps = 8;
constexpr int kScatterWarps = 4;
constexpr int kProducers = 2;
constexpr int kThreads = 32 * (kConsumerWarps + kScatterWarps) + kWarpgroup;

// Beside q and grad_out there is room for just one block of keys. So the ring holds
// slices of a block's channels, and the TMA fills a slot again as soon as its slice has been used.
constexpr int kKeys = 64;
constexpr int kSliceChunks = std::max(1, kChunks / 4), kSliceWidth = kSliceChunks * kChunk;
constexpr int kSlices = kChunks / kSliceChunks;
using SliceMap = RowMap<kKeys, kSliceChunks>;
using ChunkMap = RowMap<kKeys, 1>;

// The factors of so many blocks are kept. The tails of the keys and of q take the first one's
// room, so that the keys' tail follows their slices.
constexpr int kFactorStages = kHasTail ? 1 : 2;

constexpr int kRingBytes = 192 * 1024 - sizeof(QueryRows);
constexpr int kSlots = std::min(12, kRingBytes / SliceMap::kBytes);
static_assert(kHasTail ? kSlots == kSlices : kSlots % kSlices == 0, "a block must be contiguous");

struct Arguments : BackwardArguments {
  // All but the window's maps.
  static Arguments from(const Tensor& q, const Record& r, const BackwardArguments& common,
                        const Tensor& entries) {
    Arguments a{common, {map_of<QueryRows::Map>(q), map_of<QueryRows::Map>(r.tensor("grad_out"))}};
    a.grad_q = map_of<SliceMap>(r.tensor("grad_q"));
    a.entries = Matrix::of(entries);
    a.entry_sums = scatter::Sums::from(r);
    if (kHasTail) a.q_tail = map_of<ChunkMap>(q), a.grad_q_rows = r.data<Element>("grad_q");
    return a;
  }

  QueryRows::Map right[kTerms];  // q and grad_out
  SliceMap kv, grad_q;
  ChunkMap factors;
  Matrix entries;
  scatter::Sums entry_sums;
  Element* grad_q_rows;
  ChunkMap q_tail;
};

// A row of grad_q is `gain` times its accumulator, less `along_q` times its row of q.
struct Projection {
  float gain, along_q;
};

struct Shared {
  QueryRows rows;
  Stages<kSlots, SliceMap::kBytes> slots;
  Stages<2 * kTerms, ChunkMap::kBytes> factors;  // by stage and term
  TileScheduler<> scheduler;
  KeyMask key_mask[kSlots];
  Projection projections[2][kTileRows];  // by the parity of the tile's step
  Ring<kTerms, QueryRows::kTermBytes> row_ring;
  decltype(slots)::Ring slot_ring;
  Ring<kFactorStages, 0> factor_ring;
  Ring<2, 0> result_ring;  // a step for each two slices of grad_q that are ready to be stored

  __device__ void init() {
    scheduler.init(kConsumerWarps + kScatterWarps + kProducers + 1);
    row_ring.init(1, kConsumerWarps + kScatterWarps);
    slot_ring.init(kProducers, kConsumerWarps / 2);
    factor_ring.init(kConsumerWarps, kConsumerWarps + kScatterWarps + kWindowed);
    result_ring.init(kConsumerWarps, 1);
  }
};

// A warp's view of the block, and the steps that it has taken through each ring. A tile takes
// kSlices slots for each block of keys, and then as many for its result.
struct Role {
  const Arguments& a;
  const Params& p;
  Shared& shared;
  uint32_t slot_step = 0, factor_step = 0, result_step = 0;

  __device__ static Keys keys_of(const Tile& tile) {
    const Keys keys = tile.keys;
    if constexpr (!kWindowed) return {0, 0, uniform(keys.entry_row), uniform(keys.entry_count)};
    return {uniform(keys.window_row), uniform(keys.window_count), uniform(keys.entry_row),
            uniform(keys.entry_count)};
  }

  // The entries come first, so that their additions end before the next tile needs `rows`.
  __device__ static KeyBlock block_at(const Keys& keys, int index) {
    const int entry_blocks = ceil_div(unsigned(keys.entry_count), kKeys);
    const bool of_entries = !kWindowed || index < entry_blocks;
    const int first = (of_entries ? index : index - entry_blocks) * kKeys;
    return {of_entries, first, min(kKeys, keys.count(of_entries) - first)};
  }

  __device__ KeyMask& key_mask() const { return shared.key_mask[slot_step % kSlots]; }

  __device__ uint32_t factors(int term) const {
    // With one stage the terms trade places, or the compiler would hoist and spill their addresses.
    if (kHasTail) return shared.factors[kTerms + (factor_step + term) % kTerms];
    return shared.factors[kTerms * factor_step + term];
  }

  __device__ uint32_t key_tail() const { return shared.factors[0]; }
  __device__ uint32_t q_tail() const { return shared.factors[1]; }

  __device__ void release_rows(int term, bool enabled = true) const {
    shared.row_ring.empty(term).arrive(1, enabled);
  }
};

}  // namespace c128::attention::grad_listed

// Multiplies the keys that a token lists by its heads. A block is one warpgroup, for one token.
//
// A warp's wgmma reads only its own 16 rows of the keys. So each warp gathers those itself, and
// needs no barrier. The other blocks on the SM fill its waits.
#pragma once

#include "indexer/shared/heads.cuh"

namespace c128::indexer {

struct Lists {
  Batch batch;
  const Element* keys;     // [E, D]
  const int32_t* indices;  // [N, slots]
  int slots;

  static Lists from(const Record& r, const char* keys) {
    return {{as_table(r.tensor("table")), r.number("ratio"), int(r.tensor(keys).size(0))},
            r.data<const Element>(keys),
            r.data<const int32_t>("indices"),
            int(r.tensor("indices").size(1))};
  }
};

// A kernel of its own, which keeps the assertion's call out of those that use wgmma.
__global__ void check(const Batch batch) { batch.check(); }

// A token's heads in shared memory.
struct Heads {
  // Starts the load of `count` rows of q, from `row`. The whole block calls it.
  __device__ void load(const HeadMap& q, int row, int count, Barrier& loaded) const {
    if (threadIdx.x == 0) loaded.init(1);
    fence_async();
    __syncthreads();
    if (warp_in_block() != 0) return;
    if (elect_one()) loaded.arrive_expecting(sizeof(bytes));
    for (int i = 0; i < kChunks; ++i) q.load<Use::kLast>(chunk(i), loaded, row, 0, count, i);
  }

  __device__ uint32_t chunk(int number) const { return shared_address(bytes[number]); }

  uint8_t bytes[kChunks][HeadMap::kBytes];
};

// A stage holds a slice of the channels of a block of keys, with zeros for a key that is not seen.
// With kFp8, a key and a head are each one line of e4m3.
template <int kStages, bool kFp8 = false>
class ListedKeys {
  static constexpr int kLines = kFp8 ? 1 : kChunks;  // of a key
  static constexpr int kSliceChunks = kLines % 2 ? 1 : 2, kSlices = kLines / kSliceChunks;
  static constexpr int kAhead = (kSlices + kStages - 2) / kSlices;  // blocks that copies run ahead

 public:
  using Room = Stages<kStages, kSliceChunks * kTileChunkBytes>;

  // Starts the first copies.
  __device__ ListedKeys(const Lists& lists, int token, const Room& room)
      : ListedKeys(lists, lists.indices + int64_t(token) * lists.slots, lists.batch.visible(token),
                   room) {}

  // The same for any `list` of lists.slots numbers among the `visible` rows.
  __device__ ListedKeys(const Lists& lists, const int32_t* list, Visible visible, const Room& room)
      : lists_(lists), room_(room), list_(list), visible_(visible) {
#pragma unroll
    for (int block = 0; block <= kAhead; ++block) entries_[block + 1] = read(block);
    int end = 0;
#pragma unroll 16
    for (int slot = lane(); slot < lists.slots; slot += 32) {
      if (row_of(list_[slot]) >= 0) end = slot + 1;
    }
    blocks_ = ceil_div(__reduce_max_sync(kWholeWarp, end), kBlockKeys);
#pragma unroll
    for (int step = 0; step < kStages - 1; ++step) copy(step, entries_[1 + step / kSlices]);
  }

  // The blocks of keys, up to the last visible key.
  __device__ int blocks() const { return blocks_; }

  // Multiplies a block of keys by the heads. Call it for each block in turn, since it overwrites
  // the previous block's stage.
  __device__ void multiply(float (&dots)[kDots], const Heads& heads, int block) {
#pragma unroll
    for (int i = 0; i <= kAhead; ++i) entries_[i] = entries_[i + 1];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int step = block * kSlices + slice;
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
      fence_async();
      const AlongSum keys(room_[step], kTileChunkBytes);
      const AlongSum query(heads.chunk(slice * kSliceChunks), HeadMap::kBytes);
      wgmma_begin(dots);
#pragma unroll
      for (int k = 0; k < 4 * kSliceChunks; ++k) {
        if constexpr (kFp8) {
          wgmma_fp8<kHeads>(dots, keys, query, k, k > 0);
        } else {
          wgmma<Element, kHeads>(dots, keys, query, k, slice + k > 0);
        }
      }
      wgmma_commit();
      if (slice == 0) entries_[kAhead + 1] = read(block + kAhead + 1);
      copy(step + kStages - 1, entries_[(slice + kStages - 1) / kSlices]);
      wgmma_wait(dots);
    }
  }

  // In the block last multiplied, the row of the warp's key lane % 16, or -1.
  __device__ int row() const { return row_of(entries_[0]); }

  __device__ bool is_seen(int h) const {
    return __shfl_sync(kWholeWarp, row(), 8 * h + lane() / 4) >= 0;
  }

  // Fills a token's `results` with value_of(dots, h) for each key that is seen, and -inf elsewhere.
  template <class Value>
  __device__ void evaluate(float* results, const Heads& heads, int head_count, Value value_of) {
    float dots[kDots];
    for (int block = 0; block < blocks_; ++block) {
      multiply(dots, heads, block);
      clear_spare_heads(dots, head_count);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float value = value_of(dots, h), result = is_seen(h) ? value : -INFINITY;
        const int slot = block * kBlockKeys + tile_row(h);
        if (lane() % 4 == 0 && slot < lists_.slots) results[slot] = result;
      }
    }
    for (int slot = blocks_ * kBlockKeys + threadIdx.x; slot < lists_.slots; slot += kWarpgroup) {
      results[slot] = -INFINITY;
    }
  }

 private:
  __device__ int read(int block) const {
    const int slot = block * kBlockKeys + 16 * warp_in_group() + lane() % 16;
    return slot < lists_.slots ? list_[slot] : -1;
  }

  __device__ int row_of(int entry) const {
    return unsigned(entry) < visible_.count ? visible_.first + entry : -1;
  }

  __device__ void copy(unsigned step, int entry) const {
    if (step < blocks_ * kSlices) {
      const int piece = lane() % 8, first_channel = step % kSlices * kSliceChunks * kChunk;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = 4 * i + lane() / 8, row = __shfl_sync(kWholeWarp, row_of(entry), key);
        const Element* source =
            lists_.keys + int64_t(max(row, 0)) * (kLines * kChunk) + first_channel;
        const uint32_t target = room_[step] + swizzled(16 * warp_in_group() + key, piece);
#pragma unroll
        for (int chunk = 0; chunk < kSliceChunks; ++chunk) {
          copy_async(target + chunk * kTileChunkBytes, source + chunk * kChunk + 8 * piece, row);
        }
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  const Lists& lists_;
  const Room& room_;
  const int32_t* list_;
  Visible visible_;
  int blocks_;
  // This lane's entry in the current block and the next ones. They are read early, since a load
  // waits behind the copies that are under way.
  int entries_[kAhead + 2];
};

}  // namespace c128::indexer

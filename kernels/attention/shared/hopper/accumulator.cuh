// A PV warpgroup's half of the channels of a tile's result, and how it is written to memory.
#pragma once

#include "attention/shared/hopper/query.cuh"

namespace c128::attention {

constexpr int kPvWarps = 8;

class Accumulator {
 public:
  static constexpr int kWidth = kChannels / 2;
  static constexpr int kStagingBytes = kPvWarps * 8 * kLineBytes;
  using WarpMap = RowMap<16, kChunks / 2>;

  __device__ explicit Accumulator(int warp) : warp_(warp) {}

  __device__ int half() const { return warp_ / 4; }

  // Starts sum += weights · kKeys keys, given this warpgroup's half of their channels.
  template <int kKeys>
  __device__ void start(uint32_t weights, uint32_t own_half) {
    // One wgmma of 256 columns needs more registers than a block of 512 threads starts with.
    constexpr int kPiece = kWidth < 128 ? kWidth : 128;
    const AcrossSum keys(own_half, kKeys * kLineBytes);
    wgmma_begin(sum_);
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
#pragma unroll
      for (int first = 0; first < kWidth; first += kPiece) {
        wgmma<Element, kPiece>(sum_ + first / 2, AcrossSum(weights, 0),
                               keys.after_chunks(first / kChunk), k, true);
      }
    }
    wgmma_commit();
  }

  // The same, given all their channels.
  template <int kKeys>
  __device__ void start_on_slot(uint32_t weights, uint32_t slot) {
    start<kKeys>(weights, slot + half() * kKeys * kWidth * sizeof(Element));
  }

  __device__ void wait() { wgmma_wait(sum_); }

  // After this no warpgroup reads the last weights or keys, so the result may overwrite them.
  __device__ static void wait_for_both() { sync_group<32 * kPvWarps>(); }

  __device__ void scale(float2 by_row) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sum_[i] *= row_half(i) ? by_row.y : by_row.x;
  }

  __device__ void rotate_back(const Tile& tile, const Params& p) {
    if (half() == 1 && p.rotates()) {
      attention::rotate_back(sum_ + (kWidth - kChunk) / 2, p.rope, tile, p.geometry);
    }
  }

  // Starts the result's store by TMA. `room` is shared memory that can stage the whole tile.
  __device__ void start_write(const WarpMap& matrix, int row, int rows, uint32_t room,
                              Use use) const {
    const uint32_t box = room + warp_ * WarpMap::kBytes,
                   first = box + swizzled(lane() % 16, lane() / 16);
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      store_matrices((first ^ k % 4 * 32) + k / 4 * 16 * kLineBytes,
                     {pair(4 * k), pair(4 * k + 1), pair(4 * k + 2), pair(4 * k + 3)});
    }
    fence_async();
    const int first_row = 16 * (warp_ % 4);
    matrix.store(box, row + first_row, rows - first_row, half() * kChunks / 2, use);
  }

  // Stores the result by the threads, through kStagingBytes. It is 6% slower in the forward, as
  // these stores hold up QK's use of shared memory, but the backward has no more room.
  __device__ void write(Element* matrix, const Tile& tile, uint32_t staging) const {
    const int thread = lane(), first_row = 16 * (warp_ % 4) + thread / 8,
              rows = tile.rows - first_row;
    Element* target =
        matrix + int64_t(tile.row + first_row) * kChannels + half() * kWidth + thread % 8 * 8;
    staging += warp_ * 8 * kLineBytes;
    const uint32_t scattered = staging + swizzled(thread % 8, thread / 8);
    const uint32_t gathered = staging + swizzled(thread / 8, thread % 8);
    uint4 pieces[kWidth / kChunk][4];  // of every fourth row
    const auto stage = [&](int chunk) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int i = chunk * Chunk::kPairs + h;
        store_matrices(scattered, {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
        store_matrices(scattered ^ 64, {pair(i + 8), pair(i + 10), pair(i + 12), pair(i + 14)});
        __syncwarp();
        pieces[chunk][2 * h] = load_shared(gathered);
        pieces[chunk][2 * h + 1] = load_shared((gathered ^ 64) + 4 * kLineBytes);
        __syncwarp();
      }
    };
    stage(0);
#pragma unroll
    for (int chunk = 0; chunk < kWidth / kChunk; ++chunk) {
      if (chunk + 1 < kWidth / kChunk) stage(chunk + 1);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if (4 * r < rows) {
          store_result(target + 4 * r * kChannels + chunk * kChunk, pieces[chunk][r]);
        }
      }
    }
  }

 private:
  __device__ uint32_t pair(int i) const { return pack(sum_[2 * i], sum_[2 * i + 1]); }

  // No cache should keep it.
  __device__ static void store_result(void* address, uint4 v) {
    asm volatile(
        "st.global.L1::no_allocate.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(
            address),
        "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(kEvictFirst)
        : "memory");
  }

  float sum_[kWidth / 2] = {};
  int warp_;
};

}  // namespace c128::attention

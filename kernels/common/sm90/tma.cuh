// Moves a range of rows of a 16-bit matrix to or from shared memory. A load puts zeros around it.
//
// A box lands as [chunk][row][64 channels] in the 128-byte swizzle that wgmma reads. A whole warp
// calls each function here, and one of its threads acts.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "common/sm90/pipeline.cuh"

namespace c128::sm90 {

constexpr int kChunk = 64;  // channels in one swizzled line
constexpr int kLineBytes = 128;

// Whether an access is the last use of its data, which L2 may then drop first. Keys must not carry
// a hint of any kind: requests with one are not merged with their neighbours', which costs 50% more
// L2 traffic.
enum class Use { kShared, kLast };
constexpr uint64_t kEvictFirst = 0x12F0000000000000;  // as createpolicy makes them
constexpr uint64_t kEvictNormally = 0x1000000000000000;

// The TMA fills zeros only outside a tensor's bounds, but a ragged batch needs them at every
// sequence's end, since a zero weight times a neighbour's NaN is NaN. So a row's number is spread
// over three dimensions. The first clips the box at either end, the second picks the row, and the
// third cancels the first one's offset with a stride that wraps around 2^64.
template <int kRows, int kChunks>
struct RowMap {
  static constexpr int kBytes = kRows * kChunks * kLineBytes;

  RowMap() = default;  // for an argument that a variant does not use

  RowMap(const void* data, int64_t rows, int64_t channels, int64_t row_stride) {
    const cuuint64_t pitch = row_stride * 2;
    const cuuint64_t sizes[] = {kChunk, kFar, cuuint64_t(channels / kChunk), cuuint64_t(rows + 1),
                                kFar + 1};
    const cuuint64_t strides[] = {pitch, kLineBytes, pitch, (1ull << 34) - pitch};
    const cuuint32_t box[] = {kChunk, kRows, kChunks, 1, 1}, steps[] = {1, 1, 1, 1, 1};
    const CUresult status =
        encoder()(&map_, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, const_cast<void*>(data), sizes, strides,
                  box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
      throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
    }
  }

  // Box row i is matrix row `row + i` for begin <= i < end, and zero elsewhere. Only one side can
  // be clipped: begin <= 0, or end >= kRows.
  template <Use kUse = Use::kShared>
  __device__ void load(uint32_t target, Barrier& done, int row, int begin, int end,
                       int chunk = 0) const {
    const int4 at = place(row, begin, end, chunk);
    if (!elect_one()) return;
    asm volatile(
        "{ .reg .pred last; setp.ne.b32 last, %7, 0;\n"
        "@last "
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {0, %3, %4, %5, %6}], [%2], %8;\n"
        "@!last cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {0, %3, %4, %5, %6}], [%2]; }" ::"r"(target),
        "l"(&map_), "r"(done.address()), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
        "n"(int(kUse == Use::kLast)), "l"(kEvictFirst)
        : "memory");
  }

  // Stores the box's first `count` rows.
  __device__ void store(uint32_t source, int row, int count, int chunk = 0,
                        Use use = Use::kLast) const {
    const int4 at = place(row, 0, count, chunk);
    if (!elect_one()) return;
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
        " [%1, {0, %2, %3, %4, %5}], [%0], %6;\n"
        "cp.async.bulk.commit_group;" ::"r"(source),
        "l"(&map_), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
        "l"(use == Use::kLast ? kEvictFirst : kEvictNormally)
        : "memory");
  }

  // Prefetches the descriptor, so that the first load or store does not wait for it.
  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(&map_)); }

 private:
  static constexpr int kFar = 1 << 30;

  __device__ static int4 place(int row, int begin, int end, int chunk) {
    const bool at_start = begin > 0;
    const int edge = at_start ? begin : max(0, min(end, kRows)), far = at_start ? 0 : kFar;
    return {far - edge, chunk, row + edge, far};
  }

  static auto encoder() {
    static const auto function = [] {
      void* address = nullptr;
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000,
                                       cudaEnableDefault);
      if (!address) throw std::runtime_error("the CUDA driver lacks cuTensorMapEncodeTiled");
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(address);
    }();
    return function;
  }

  CUtensorMap map_;
};

// The functions below move bytes as they are. Addresses and sizes are multiples of 16.

__device__ inline void load_bytes(uint32_t target, Barrier& done, const void* source, int bytes) {
  if (!elect_one()) return;
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(done.address())
      : "memory");
}

__device__ inline void store_bytes(void* target, uint32_t source, int bytes) {
  if (!elect_one()) return;
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::
          "l"(target),
      "r"(source), "r"(bytes)
      : "memory");
}

// Waits until the warp's stores, but for the last kPending, have read their sources.
template <int kPending = 0>
__device__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
  __syncwarp();
}

}  // namespace c128::sm90

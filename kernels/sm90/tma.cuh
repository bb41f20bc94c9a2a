// Loads a range of rows of a 16-bit matrix into shared memory, with zeros around it.
//
// A box lands as [chunk][row][64 channels] in the 128-byte swizzle that wgmma reads.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "sm90/pipeline.cuh"

namespace c128::sm90 {

constexpr int kChunk = 64;        // channels in one swizzled line
constexpr int kLineBytes = 128;

// The TMA zero-fills only outside a tensor's bounds, but a ragged batch needs it at every sequence's
// end: a zero weight times a neighbour's NaN is NaN. So a row's number is spread over three
// dimensions. The first clips the box at either of its ends, and the second picks the place. The
// third takes back the first one's length, by a stride that wraps around 2^64.
template <int kRows, int kChunks>
struct RowMap {
  static constexpr int kBytes = kRows * kChunks * kLineBytes;

  RowMap(const void* data, int64_t rows, int64_t channels, int64_t row_stride) {
    const cuuint64_t pitch = row_stride * 2;
    const cuuint64_t sizes[] = {kChunk, kFar, cuuint64_t(channels / kChunk), cuuint64_t(rows + 1), kFar + 1};
    const cuuint64_t strides[] = {pitch, kLineBytes, pitch, (1ull << 34) - pitch};
    const cuuint32_t box[] = {kChunk, kRows, kChunks, 1, 1}, steps[] = {1, 1, 1, 1, 1};
    const CUresult status = encoder()(
        &map_, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, const_cast<void*>(data), sizes, strides, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
      throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
    }
  }

  // Box row i is matrix row `row + i` for begin <= i < end, and zero elsewhere. Only one side can be
  // clipped: begin <= 0, or end >= kRows.
  __device__ void load(uint32_t target, Barrier& done, int row, int begin, int end,
                       int chunk = 0) const {
    const bool at_start = begin > 0;
    const int edge = at_start ? begin : max(0, min(end, kRows)), far = at_start ? 0 : kFar;
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {0, %3, %4, %5, %6}], [%2];" ::"r"(target),
        "l"(&map_), "r"(done.address()), "r"(far - edge), "r"(chunk), "r"(row + edge), "r"(far)
        : "memory");
  }

 private:
  static constexpr int kFar = 1 << 30;

  static auto encoder() {
    static const auto function = [] {
      void* address = nullptr;
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000, cudaEnableDefault);
      if (!address) throw std::runtime_error("the CUDA driver lacks cuTensorMapEncodeTiled");
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(address);
    }();
    return function;
  }

  CUtensorMap map_;
};

__device__ inline void prefetch_line(const void* data) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(data));
}

// `data` and `bytes` are multiples of 16.
__device__ inline void prefetch_to_l2(const void* data, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes));
}

}  // namespace c128::sm90

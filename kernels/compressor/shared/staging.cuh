// A thread's strip, copied into shared memory while the thread works on the one before.
#pragma once

#include "compressor/shared/pooling.cuh"

namespace c128 {

template <class Tile, class T>
class StagedStrip {
 public:
  using Row = Packed<T>;
  static constexpr int kRowBytes = Tile::kThreads * sizeof(Row);  // row i of every thread's strip
  static constexpr int kBytes = Tile::kStripRows * kRowBytes;

  // At `offset` in the block's dynamic shared memory. The shuffle hides the address's uniform part:
  // ptxas 13.0 emits an illegal instruction for a cp.async that has both such a part and a hint.
  __device__ explicit StagedStrip(int offset) {
    extern __shared__ uint4 dynamic_shared[];
    const unsigned address = __cvta_generic_to_shared(dynamic_shared) + threadIdx.x * sizeof(Row);
    own_ = __shfl_sync(kWholeWarp, address, threadIdx.x % 32) + offset;
  }

  __device__ __forceinline__ void fetch(SpanRows<const T> rows) const {
    const int turn = threadIdx.x % kSharers, first_row = Tile::row_lane() + turn * Tile::kRowLanes;
    const T* source = rows.first + first_row * rows.stride + Tile::channel() - turn * kWidth;
    const unsigned target = own_ + turn * (kRowBytes - sizeof(Row));
#pragma unroll
    for (int i = 0; i < Tile::kStripRows; i += kSharers) {
      const bool all_exist = (i + kSharers) * Tile::kRowLanes <= Tile::kRows;
      if (all_exist || first_row + i * Tile::kRowLanes < Tile::kRows) {
        const int64_t jump = Tile::is_late(i + turn) ? rows.jump : 0;
        copy(target + i * kRowBytes, source + i * Tile::kRowLanes * rows.stride + jump);
      }
    }
  }

  // For rows that lie apart: fetches row j of the span from `slice_of(j)`, if `is_wanted(j)`.
  template <class IsWanted, class SliceOf>
  __device__ __forceinline__ void gather(IsWanted is_wanted, SliceOf slice_of) const {
    const int turn = threadIdx.x % kSharers;
#pragma unroll
    for (int first = 0; first < Tile::kStripRows; first += kSharers) {
      const int i = first + turn, j = Tile::row_lane() + i * Tile::kRowLanes;
      if (j < Tile::kRows && is_wanted(j)) {
        const unsigned target = own_ + i * kRowBytes - turn * sizeof(Row);
        copy(target, slice_of(j) + (Tile::channel() - turn * kWidth));
      }
    }
  }

  // For all of the warp's fetches.
  __device__ static void wait() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncwarp();
  }

  __device__ Row operator[](int i) const {
    return *static_cast<const Row*>(__cvta_shared_to_generic(own_ + i * kRowBytes));
  }

 private:
  // A copy is 16 bytes, so threads whose rows are narrower take turns to fetch for each other.
  static constexpr int kSharers = 16 / sizeof(Row);

  __device__ static void copy(unsigned target, const T* source) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;\n"
        "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, once; }" ::"r"(target),
        "l"(source)
        : "memory");
#else
    *static_cast<uint4*>(__cvta_shared_to_generic(target)) =
        *reinterpret_cast<const uint4*>(source);
#endif
  }

  unsigned own_;
};

}  // namespace c128

// Rounds the indexer's queries and keys to e4m3, as `common/fp8.py` defines it.
#pragma once

#include <cuda_fp8.h>

#include "indexer/shared/heads.cuh"

namespace c128::indexer::fp8 {

// A row of 128 channels is then one swizzled line. Eight neighbouring threads round it.
constexpr int kRowThreads = 8;

// The pages of `key_pages.py`: 64 rows, and then their scales.
constexpr int kScaleBytes = kBlockKeys * sizeof(float);
constexpr int kPageLines = kBlockKeys + kScaleBytes / kLineBytes;

__device__ inline const float* scales_of(const uint8_t* pool, int64_t page) {
  return reinterpret_cast<const float*>(pool + (page * kPageLines + kBlockKeys) * kLineBytes);
}

// A thread's 16 channels of a row.
struct Piece {
  __device__ static Piece load(const Element* row) {
    const uint4* own = reinterpret_cast<const uint4*>(row) + threadIdx.x % kRowThreads * 2;
    return {{__ldg(own), __ldg(own + 1)}};
  }

  // The row's scale, or NaN if the row is not finite. A whole warp calls this.
  __device__ float scale() const {
    // Magnitudes order as their bits do, with NaN above all.
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = __vmaxu2(largest, pair(i) & 0x7fff7fff);
    largest = max(largest >> 16, largest & 0xffff);
#pragma unroll
    for (int bit = 1; bit < kRowThreads; bit *= 2) {
      largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, bit));
    }
    const float size = unpack(largest).x;
    const int above_448 = __float_as_int(fmaxf(size, 1e-4f)) - __float_as_int(448);
    const int exponent = ((above_448 + (1 << 23) - 1) >> 23) + 127;
    return size < INFINITY ? __int_as_float(exponent << 23) : NAN;
  }

  __device__ uint4 bytes(float scale) const {
    const float inverse = __int_as_float((254 << 23) - __float_as_int(scale));
    const auto two = [&](int i) -> uint32_t {
      const float2 x = unpack(pair(i));
      return __nv_cvt_float2_to_fp8x2({x.x * inverse, x.y * inverse}, __NV_SATFINITE, __NV_E4M3);
    };
    const auto four = [&](int i) { return two(2 * i) | two(2 * i + 1) << 16; };
    return {four(0), four(1), four(2), four(3)};
  }

  __device__ uint32_t pair(int i) const { return (&halves[i / 4].x)[i % 4]; }

  uint4 halves[2];
};

// Block p rounds the entry rows from 64p into page p. With `pages`, `keys` is a pool.
__global__ void __launch_bounds__(kBlockKeys* kRowThreads)
    round_keys(const Element* keys, const int32_t* pages, int rows, uint8_t* rounded) {
  const int key = threadIdx.x / kRowThreads;
  const int64_t row = pages ? int64_t(pages[blockIdx.x]) * kBlockKeys + key
                            : min(int(blockIdx.x) * kBlockKeys + key, rows - 1);
  const Piece piece = Piece::load(keys + row * kChannels);
  const float scale = piece.scale();
  uint8_t* page = rounded + int64_t(blockIdx.x) * kPageLines * kLineBytes;
  reinterpret_cast<uint4*>(page)[threadIdx.x] = piece.bytes(scale);
  if (threadIdx.x % kRowThreads == 0) {
    reinterpret_cast<float*>(page + kBlockKeys * kLineBytes)[key] = scale;
  }
}

}  // namespace c128::indexer::fp8

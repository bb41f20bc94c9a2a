// How a tile of 64 rows lies in a warpgroup's registers, and how it moves to and from memory.
//
// A thread holds two rows (h = 0, 1), and of every 8 columns one adjacent pair. Pair 2j + h is
// columns 8j + 2·(lane%4) and the next of row h: one packed register, or two floats.
#pragma once

#include "common/cuda.cuh"
#include "common/sm90/shared_memory.cuh"
#include "common/sm90/wgmma.cuh"

#ifndef C128_TAIL
#define C128_TAIL 0
#endif

namespace c128::sm90 {

// A library is built for one dtype and one head size.
using Element = C128_ELEMENT;
constexpr int kChannels = C128_CHANNELS;

// In latent attention q and the keys have one more chunk, the tail, which is no part of a value.
constexpr bool kHasTail = C128_TAIL > 0;
constexpr int kKeyChannels = kChannels + C128_TAIL, kKeyChunks = kKeyChannels / kChunk;
static_assert(C128_TAIL == 0 || C128_TAIL == kChunk);

constexpr int kTileRows = 64;  // the rows of one wgmma
constexpr int kChunks = kChannels / kChunk;
constexpr int kTileChunkBytes = kTileRows * kLineBytes;
constexpr int kSteps = kChannels / 16;  // of a product that sums over the channels

__device__ inline int thread_in_group() { return thread_in_block() % kWarpgroup; }
__device__ inline int warp_in_group() { return thread_in_block() / 32 % 4; }
__device__ inline int tile_row(int h) { return 16 * warp_in_group() + 8 * h + lane() / 4; }

// Element i of an accumulator is in column first_column() + column(i).
__device__ inline int first_column() { return lane() % 4 * 2; }
__device__ constexpr int column(int i) { return i / 4 * 8 + i % 2; }
__device__ constexpr int row_half(int i) { return i / 2 % 2; }

__device__ inline uint32_t pack(float a, float b) {
  if constexpr (std::is_same_v<Element, __half>) {
    const __half2 pair = __floats2half2_rn(a, b);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(a, b);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

__device__ inline float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<Element, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
}

__device__ inline uint32_t scale_pair(uint32_t pair, float factor) {
  const float2 x = unpack(pair);
  return pack(x.x * factor, x.y * factor);
}

// The sum and the maximum over the four threads that share a row.
__device__ inline float row_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

__device__ inline float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

// A thread's pairs of one chunk. Step k is channels 16k to 16k + 15: pairs 4k to 4k + 3.
struct Chunk {
  // The warp's 16 rows, of a chunk of the whole tile in shared memory. With
  // `thread_in_block()`, the addresses are not kept in registers between calls.
  __device__ static Chunk load(uint32_t lines, uint32_t thread = threadIdx.x) {
    Chunk chunk;
#pragma unroll
    for (int k = 0; k < 4; ++k) chunk.steps[k] = load_matrices(lines + offset(k, thread));
    return chunk;
  }

  __device__ void store(uint32_t lines) const {
#pragma unroll
    for (int k = 0; k < 4; ++k) store_matrices(lines + offset(k, threadIdx.x), steps[k]);
  }

  // Adds the squares of this thread's part of each of its two rows.
  __device__ void add_squares(float (&sums)[2]) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 x = unpack((*this)[i]);
      sums[i % 2] += x.x * x.x + x.y * x.y;
    }
  }

  __device__ uint32_t& operator[](int i) { return (&steps[i / 4].x)[i % 4]; }
  __device__ uint32_t operator[](int i) const { return (&steps[i / 4].x)[i % 4]; }

  static constexpr int kPairs = kChunk / 4;
  uint4 steps[4];

 private:
  __device__ static uint32_t offset(int k, uint32_t thread) {
    return swizzled(thread / 32 % 4 * 16 + thread % 16, thread / 16 % 2) ^ k * 32;
  }
};

// The TMA's description of a matrix, or of a contiguous tensor seen as one.
template <class Map>
Map map_of(const Tensor& tensor) {
  const int64_t channels = tensor.size(-1);
  return Map(data<const Element>(tensor), tensor.numel() / channels, channels,
             tensor.ndim() == 2 && tensor.size(0) > 1 ? tensor.stride(0) : channels);
}

}  // namespace c128::sm90

// A tile's rows in a warpgroup's registers, and their ways to and from memory.
//
// A thread holds two rows (h = 0, 1), and of every 8 columns one adjacent pair. Pair 2j + h is
// columns 8j + 2·(lane%4) and the next of row h: one packed register, or two floats.
#pragma once

#include "attention/shared/hopper/tile.cuh"
#include "common/sm90/tma.cuh"
#include "common/sm90/wgmma.cuh"

namespace c128::attention {

using namespace sm90;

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

// Over the four threads that share a row.
__device__ inline float row_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

__device__ inline float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

// ---- Shared memory ----

// The offset of a line's 16-byte piece under the swizzle.
__device__ inline uint32_t swizzled(int line, int piece) {
  return line * kLineBytes + (piece ^ line % 8) * 16;
}

__device__ inline uint4 load_shared(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

__device__ inline void store_shared(uint32_t address, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

// Four 8 × 8 matrices. Each thread gives the address of one of their 32 rows.
__device__ inline uint4 load_matrices(uint32_t address) {
  uint4 pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
               : "r"(address)
               : "memory");
  return pairs;
}

__device__ inline void store_matrices(uint32_t address, uint4 pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
               : "memory");
}

// A thread's pairs of one chunk. Step k is channels 16k to 16k + 15: pairs 4k to 4k + 3.
struct Chunk {
  // The warp's 16 rows, of a chunk of the whole tile in shared memory.
  __device__ static Chunk load(uint32_t lines) {
    Chunk chunk;
#pragma unroll
    for (int k = 0; k < 4; ++k) chunk.steps[k] = load_matrices(lines + offset(k));
    return chunk;
  }

  __device__ void store(uint32_t lines) const {
#pragma unroll
    for (int k = 0; k < 4; ++k) store_matrices(lines + offset(k), steps[k]);
  }

  __device__ uint32_t& operator[](int i) { return (&steps[i / 4].x)[i % 4]; }
  __device__ uint32_t operator[](int i) const { return (&steps[i / 4].x)[i % 4]; }

  static constexpr int kPairs = kChunk / 4;
  uint4 steps[4];

 private:
  __device__ static uint32_t offset(int k) {
    return swizzled(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16, threadIdx.x / 16 % 2) ^ k * 32;
  }
};

// A tile's rows in shared memory, as two halves of their channels that need not be adjacent.
struct TileRows {
  __device__ uint32_t chunk(int number) const {
    return halves[number / (kChunks / 2)] + number % (kChunks / 2) * kTileChunkBytes;
  }

  uint32_t halves[2];
};

// Stores weights transposed: a line per key, and in it the tile's 64 rows.
class WeightWriter {
 public:
  __device__ WeightWriter()
      : offset_(swizzled(lane() / 16 * 8 + lane() % 8, 2 * warp_in_group() + lane() / 8 % 2)) {}

  // Keys 16k to 16k + 15, from 8 elements of an accumulator.
  __device__ void store(uint32_t lines, int k, const float* w) const {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     lines + offset_ + k * 16 * kLineBytes),
                 "r"(pack(w[0], w[1])), "r"(pack(w[2], w[3])), "r"(pack(w[4], w[5])),
                 "r"(pack(w[6], w[7]))
                 : "memory");
  }

  template <int kCount>
  __device__ void store_all(uint32_t lines, const float (&weights)[kCount]) const {
#pragma unroll
    for (int k = 0; k < kCount / 8; ++k) store(lines, k, weights + 8 * k);
  }

  // The shuffle keeps this in a register, where the compiler would read the thread's index again.
  const int row_pair = __shfl_sync(kWholeWarp, thread_in_group() / 4, lane());

 private:
  uint32_t offset_;
};

// Sets the elements that their row does not see.
template <int kKeys>
__device__ void hide(float* logits, float value, const Tile& tile, const KeyBlock& block,
                     const Geometry& geometry) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const Columns seen = tile.visible(tile_row(h), block, geometry).from(first_column());
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (row_half(i) == h && !seen.has(column(i))) logits[i] = value;
    }
  }
}

}  // namespace c128::attention

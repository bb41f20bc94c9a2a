// A tile's rows in a warpgroup's registers, and their ways to and from memory.
//
// A thread holds two rows (h = 0, 1), and of every 8 columns one adjacent pair. Pair 2j + h is
// columns 8j + 2·(lane%4) and the next of row h: one packed register, or two floats.
#pragma once

#include "attention/hopper/tile.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace c128::attention {

using namespace sm90;

constexpr int kChunks = kChannels / kChunk;
constexpr int kChunkPairs = kChunk / 4;  // a thread's share of a chunk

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

// Past L1, which is small beside this much shared memory and holds the tiles and the angles.
__device__ inline void store_global(void* address, uint4 v) {
  asm volatile("st.global.L1::no_allocate.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.x),
               "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

// A chunk of the warp's 16 rows, whose first line is at `lines`.
__device__ inline void load_chunk(uint32_t* pairs, uint32_t lines) {
  const uint32_t first = lines + swizzled(lane() % 16, lane() / 16);
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    uint32_t* p = pairs + 4 * k;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
                 : "r"(first ^ k * 32)
                 : "memory");
  }
}

__device__ inline void store_chunk(uint32_t lines, const uint32_t* pairs) {
  const uint32_t first = lines + swizzled(lane() % 16, lane() / 16);
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const uint32_t* p = pairs + 4 * k;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(first ^ k * 32),
                 "r"(p[0]), "r"(p[1]), "r"(p[2]), "r"(p[3])
                 : "memory");
  }
}

// Weights of kKeys keys, transposed: a line per key, and in it the tile's 64 rows.
template <int kKeys>
__device__ void store_weights(uint32_t lines, const float* weights) {
  const uint32_t first = lines + swizzled(lane() / 16 * 8 + lane() % 8, 2 * warp_in_group() + lane() / 8 % 2);
#pragma unroll
  for (int k = 0; k < kKeys / 16; ++k) {
    const float* w = weights + 8 * k;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     first + k * 16 * kLineBytes),
                 "r"(pack(w[0], w[1])), "r"(pack(w[2], w[3])), "r"(pack(w[4], w[5])),
                 "r"(pack(w[6], w[7]))
                 : "memory");
  }
}

// Step k of sum += weights · keys. One wgmma of 256 columns would need more registers than a block
// of 512 threads starts with, and ptxas refuses that.
template <int kCount>
__device__ void add_weighted(float (&sum)[kCount], AcrossSum weights, AcrossSum keys, int k) {
  constexpr int kWidth = kCount < 64 ? 2 * kCount : 128;
#pragma unroll
  for (int first = 0; first < 2 * kCount; first += kWidth) {
    wgmma<Element, kWidth>(sum + first / 2, weights, keys.after_chunks(first / kChunk), k, true);
  }
}

// Transposes four pairs among a row's four threads, so that each holds 8 adjacent columns.
__device__ inline uint4 gather_columns(uint4 v, int thread) {
  const auto trade = [&](uint32_t& low, uint32_t& high, int bit) {
    const uint32_t got = __shfl_xor_sync(kWholeWarp, thread & bit ? low : high, bit);
    low = thread & bit ? got : low, high = thread & bit ? high : got;
  };
  trade(v.x, v.y, 1), trade(v.z, v.w, 1), trade(v.x, v.z, 2), trade(v.y, v.w, 2);
  return v;
}

// Writes a chunk of the tile's rows, which lie kPitch apart. `pair(i)` gives packed pair i.
template <int kPitch, class Pair>
__device__ void write_chunk(Element* first_row, int rows, Pair pair) {
  const int thread = lane() % 4, row = tile_row(0);
  Element* target = first_row + row * kPitch + 8 * thread;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
#pragma unroll
    for (int j = 0; j < kChunk / 8; j += 4) {
      const int i = 2 * j + h;
      const uint4 columns = gather_columns({pair(i), pair(i + 2), pair(i + 4), pair(i + 6)}, thread);
      if (row + 8 * h < rows) store_global(target + 8 * h * kPitch + 8 * j, columns);
    }
  }
}

// Writes one half of the channels of a tile's rows. `finish` first gets the rows' last chunk, once
// the other chunks' registers are free.
template <int kCount, class Finish>
__device__ void write_rows(Element* matrix, float (&sum)[kCount], const Tile& tile, int half, Finish finish) {
  Element* target = matrix + int64_t(tile.row) * kChannels + half * kChannels / 2;
#pragma unroll
  for (int chunk = 0; chunk < kChunks / 2; ++chunk) {
    float* x = sum + chunk * 2 * kChunkPairs;
    if (chunk == kChunks / 2 - 1 && half == 1) finish(x);
    write_chunk<kChannels>(target + chunk * kChunk, tile.rows, [&](int i) { return pack(x[2 * i], x[2 * i + 1]); });
  }
}

// Sets the elements that their row does not see.
template <int kKeys>
__device__ void hide(float* logits, float value, const Tile& tile, const KeyBlock& block,
                     const Geometry& geometry) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const Columns seen = tile.visible(tile_row(h), block, geometry).from(first_column());
    if (seen.has(0) && seen.has(column(kKeys / 2 - 1))) continue;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (row_half(i) == h && !seen.has(column(i))) logits[i] = value;
    }
  }
}

}  // namespace c128::attention

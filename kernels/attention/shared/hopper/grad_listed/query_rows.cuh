// A tile's rows of q and of grad_out in shared memory, and what the backward computes from them
// before it meets any key.
//
// The two alternate in groups of 8 rows. So one product with the keys gives each thread a row's
// logits and that same row's grad_out · keys, and a warp's wgmma reads only the warp's own 8 rows.
#pragma once

#include "attention/shared/hopper/backward.cuh"

namespace c128::attention::grad_listed {

class QueryRows {
 public:
  static constexpr int kGroupRows = 8, kGroups = kTileRows / kGroupRows;
  using Map = RowMap<kGroupRows, kChunks>;
  static constexpr int kChunkBytes = kGroupRows * kLineBytes, kTermBytes = kGroups * Map::kBytes;

  __device__ uint32_t group(int number, int term) const {
    return shared_address(bytes_) + (number * kTerms + term) * Map::kBytes;
  }

  // Half of the tile's rows, of both terms, for a product that sums over the channels.
  __device__ auto interleaved(int half) const {
    return Operand<Lines::kAlongSum, Map::kBytes>(group(half * kGroups / 2, 0), kChunkBytes);
  }

  // All the rows of one term, for a product that sums over them.
  __device__ auto of_term(int term) const {
    return Operand<Lines::kAcrossSum, kTerms * Map::kBytes>(group(0, term), kChunkBytes);
  }

  // A chunk of the 16 rows that this warp has in an accumulator.
  __device__ Chunk load_chunk(int term, int number) const {
    const uint32_t first = group(2 * warp_in_group() + lane() / 8 % 2, term) +
                           number * kChunkBytes + swizzled(lane() % 8, lane() / 16);
    Chunk chunk;
#pragma unroll
    for (int k = 0; k < 4; ++k) chunk.steps[k] = load_matrices(first ^ k * 32);
    return chunk;
  }

 private:
  uint8_t bytes_[kTerms * kTermBytes];
};

// Reads 16 bytes of global memory that no cache should keep.
__device__ inline uint4 load_once(const void* address) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address), "l"(kEvictFirst));
  return v;
}

// The dot products of a warp's 8 rows with 8 others, on the tensor cores. A row's four threads may
// bring its channels in any order, as long as both factors have the same.
class RowDots {
 public:
  __device__ void add(uint4 a, uint4 b) {
    multiply(sums_[0], a.x, a.y, b.x, b.y);
    multiply(sums_[1], a.z, a.w, b.z, b.w);
  }

  // This thread's row, which is on the product's diagonal.
  __device__ float total() const {
    const int row = lane() / 4;
    const float own = row % 2 ? sums_[0][1] + sums_[1][1] : sums_[0][0] + sums_[1][0];
    return __shfl_sync(kWholeWarp, own, 4 * row + row / 2);
  }

 private:
  __device__ static void multiply(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t b0,
                                  uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.%9.f32 {%0, %1, %2, %3}, {%4, %8, %5, %8}, "
        "{%6, %7}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a0), "r"(a1), "r"(b0), "r"(b1), "r"(0), "C"(PtxType<Element>::kName));
  }

  float sums_[2][4] = {};
};

// One warp's 8 rows of one term. Row lane / 4 belongs to four threads, which take it in pieces of
// 16 bytes.
class RowGroup {
 public:
  static constexpr int kPieces = 2 * kChunks;  // of a thread
  using Pieces = uint4[kPieces];

  __device__ explicit RowGroup(uint32_t address) : address_(address) {}

  // Reads the same pieces of a row in global memory.
  __device__ static void fetch(Pieces& pieces, const Element* row) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      pieces[i] = load_once(row + i / 2 * kChunk + 8 * place_of(i));
    }
  }

  __device__ float dot(const Pieces& other) const {
    RowDots dots;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) dots.add(load_shared(piece(i)), other[i]);
    return dots.total();
  }

  __device__ float sum_of_squares() const {
    RowDots dots;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint4 x = load_shared(piece(i));
      dots.add(x, x);
    }
    return dots.total();
  }

  __device__ void scale(float factor) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint4 x = load_shared(piece(i));
      store_shared(piece(i), {scale_pair(x.x, factor), scale_pair(x.y, factor),
                              scale_pair(x.z, factor), scale_pair(x.w, factor)});
    }
    __syncwarp();
  }

  // Applies RoPE to the last chunk. angles[j] is for this thread's pair among its channels from 8j.
  __device__ void rotate(const float2 (&angles)[kChunk / 8]) const {
#pragma unroll
    for (int j = 0; j < kChunk / 8; j += 4) {
      const uint32_t address = chunk(kChunks - 1) + swizzled(lane() % 8, j + lane() / 8);
      const auto rotated = [&](uint32_t pair, int i) {
        const float2 x = rotate_pair(unpack(pair), angles[j + i]);
        return pack(x.x, x.y);
      };
      const uint4 x = load_matrices(address);
      store_matrices(address, {rotated(x.x, 0), rotated(x.y, 1), rotated(x.z, 2), rotated(x.w, 3)});
    }
  }

  __device__ uint32_t chunk(int number) const { return address_ + number * QueryRows::kChunkBytes; }

 private:
  // Neighbouring rows take a line's halves in opposite order, which avoids bank conflicts.
  __device__ static int place_of(int i) { return lane() % 8 ^ i % 2 * 4; }

  __device__ uint32_t piece(int i) const {
    return chunk(i / 2) + swizzled(lane() / 4, place_of(i));
  }

  uint32_t address_;
};

}  // namespace c128::attention::grad_listed

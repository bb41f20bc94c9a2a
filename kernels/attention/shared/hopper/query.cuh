// The query norm and RoPE, applied in registers.
//
// The norm is one factor per row, so it scales the logits and q itself stays as it is. The rotary
// channels all lie in the last chunk.
#pragma once

#include "attention/shared/hopper/fragment.cuh"

namespace c128::attention {

__device__ inline float2 turn(float2 x, float2 angle) {
  return {x.x * angle.x - x.y * angle.y, x.x * angle.y + x.y * angle.x};
}

// Brings a sector into L1. A miss later would queue behind the bulk loads for microseconds.
__device__ inline void touch(const void* address) {
  // A prefetch instruction stops at L2, and a load whose value is unused is dropped.
  asm volatile(
      "{ .reg .b32 x; .reg .pred p; ld.global.ca.b32 x, [%0]; setp.eq.b32 p, x, -1; @p "
      "nanosleep.u32 0; }" ::"l"(address));
}

// One token's angles, as a thread sees them.
struct TokenAngles {
  const float *cos, *sin;  // where the thread's pair of the chunk's first columns would be
  int unrotated;           // how many pairs before the first that is rotated

  // For the thread's pair among columns 8j to 8j + 7 of the last chunk.
  __device__ float2 operator[](int j) const {
    return 4 * j < unrotated ? float2{1, 0} : float2{cos[4 * j], sin[4 * j]};
  }
};

struct Rope {
  const float *cos, *sin;  // [N, pairs]
  int pairs;               // 0 without RoPE

  __device__ TokenAngles of(int token) const {
    const int unrotated = kChunk / 2 - pairs - lane() % 4;
    const int64_t first = int64_t(token) * pairs - unrotated;
    return {cos + first, sin + first, unrotated};
  }

  // By a whole warp.
  __device__ void prefetch(const Tile& tile, const Geometry& geometry) const {
    const int64_t first = int64_t(tile.token(0, geometry)) * pairs;
    const int count = (tile.token(kTileRows, geometry) + 1) * int64_t(pairs) - first;
#pragma unroll 1
    for (int i = lane(); i < count; i += 32) touch(cos + first + i), touch(sin + first + i);
  }

  // Rotates the last chunk of an accumulator back.
  __device__ void undo(float* chunk, const Tile& tile, const Geometry& geometry) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const TokenAngles angles = of(tile.token(tile_row(h), geometry));
#pragma unroll
      for (int j = 0; j < kChunk / 8; ++j) {
        float* x = chunk + 4 * j + 2 * h;
        const float2 by = angles[j], turned = turn({x[0], x[1]}, {by.x, -by.y});
        x[0] = turned.x, x[1] = turned.y;
      }
    }
  }
};

// A thread's angles. They are loaded before the wait for q, which hides their latency.
class Angles {
 public:
  __device__ Angles(const Rope& rope, const Tile& tile, const Geometry& geometry) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const TokenAngles angles = rope.of(tile.token(tile_row(h), geometry));
#pragma unroll
      for (int j = 0; j < kChunk / 8; ++j) of_pair_[2 * j + h] = angles[j];
    }
  }

  __device__ Chunk rotate(Chunk chunk) const {
#pragma unroll
    for (int i = 0; i < Chunk::kPairs; ++i) {
      const float2 turned = turn(unpack(chunk[i]), of_pair_[i]);
      chunk[i] = pack(turned.x, turned.y);
    }
    return chunk;
  }

 private:
  float2 of_pair_[kChunk / 4];
};

struct Norm {
  bool enabled;
  float eps;
};

// The left operand of the logits. From registers it takes half the shared memory traffic, and its
// slot is free for the next load at once. The last chunks, which do not fit, are parked in shared
// memory.
class Query {
 public:
  static constexpr int kParked = kChunks > 6 ? kChunks - 6 : 1, kHeld = kChunks - kParked;
  using Parking = uint8_t[kParked][kTileChunkBytes];

  __device__ Query(const TileRows& source, const Angles& angles, Parking& parking)
      : parking_(shared_address(parking)) {
    Chunk passing[kParked];
#pragma unroll
    for (int i = 0; i < kParked; ++i) passing[i] = Chunk::load(source.chunk(kHeld + i));
#pragma unroll
    for (int i = 0; i < kParked; ++i) {
      add_squares(passing[i]);
      (i < kParked - 1 ? passing[i] : angles.rotate(passing[i]))
          .store(parking_ + i * kTileChunkBytes);
    }
    pin(squares_);  // or the sums sink below the next loads, and there are no registers for both
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = Chunk::load(source.chunk(i));
    fence_async();  // enough, since a warp's wgmma reads only the warp's own rows
  }

  __device__ uint32_t rotated_chunk() const { return parking_ + (kParked - 1) * kTileChunkBytes; }

  // The norm's factor of each row. It takes some 400 cycles, so call it once, while a product runs.
  __device__ float2 factors(const Norm& norm) {
    if (!norm.enabled) return {1, 1};
#pragma unroll
    for (Chunk& chunk : held_) add_squares(chunk);
    const auto of_row = [&](int h) {
      return rsqrtf(row_sum(squares_[h] + squares_[2 + h]) / kChannels + norm.eps);
    };
    return {of_row(0), of_row(1)};
  }

  // Step k of dots = q · keysᵀ.
  template <int kCount>
  __device__ void dot(float (&dots)[kCount], AlongSum keys, int k) const {
    if (k < 4 * kHeld) {
      wgmma<Element, 2 * kCount>(dots, held_[k / 4].steps[k % 4], keys, k, k > 0);
    } else {
      wgmma<Element, 2 * kCount>(dots, AlongSum(parking_, kTileChunkBytes),
                                 keys.after_chunks(kHeld), k - 4 * kHeld, true);
    }
  }

 private:
  __device__ void add_squares(const Chunk& chunk) {
#pragma unroll
    for (int i = 0; i < Chunk::kPairs; ++i) {
      uint32_t pair = chunk[i];
      asm volatile("" : "+r"(pair));  // or all the unpacking is hoisted out of the caller's loop
      const float2 x = unpack(pair);
      squares_[i % 2] += x.x * x.x, squares_[2 + i % 2] += x.y * x.y;
    }
  }

  Chunk held_[kHeld];
  float squares_[4] = {};
  uint32_t parking_;
};

// What the forward and the backward both take.
struct Problem {
  Tiles tiles;
  Geometry geometry;
  Rope rope;
  Norm norm;
  float scale;
  const float* sink;  // [H], or null

  __device__ float sink_of(int row) const {
    return sink ? sink[row - row / geometry.heads * geometry.heads.value] : -INFINITY;
  }
};

}  // namespace c128::attention

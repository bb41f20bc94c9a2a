// The query norm and RoPE, applied in registers.
//
// The norm is one factor per row, so it scales the logits and q itself stays as it is. The rotary
// channels all lie in the last chunk.
#pragma once

#include "attention/hopper/fragment.cuh"

namespace c128::attention {

__device__ inline float2 turn(float2 x, float2 angle) {
  return {x.x * angle.x - x.y * angle.y, x.x * angle.y + x.y * angle.x};
}

// Brings a sector into L1. A miss later would queue behind the bulk loads for microseconds.
__device__ inline void touch(const float* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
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

  // Rotates the last chunk, and adds the squares of what it held to each row's `squares`.
  __device__ void apply(uint4 (&chunk)[4], float (&squares)[2]) const {
#pragma unroll
    for (int i = 0; i < kChunk / 4; ++i) {
      uint32_t& pair = reinterpret_cast<uint32_t*>(chunk)[i];
      const float2 x = unpack(pair), turned = turn(x, of_pair_[i]);
      squares[i % 2] += x.x * x.x + x.y * x.y;
      pair = pack(turned.x, turned.y);
    }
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
  static constexpr int kChunkBytes = kTileRows * kLineBytes;
  using Parking = uint8_t[kParked][kChunkBytes];

  static_assert(kParked <= 2);

  // Calls `release` once it has read the source.
  template <int kRows, class Release>
  __device__ Query(const WarpRows<kRows>& source, const Angles& angles, const Norm& norm, Parking& parking, Release release)
      : parking_(shared_address(parking)) {
    // While the tensor cores run, shared memory answers slowly. So all loads go out before any use.
    const WarpRows<kTileRows> parked(parking_);
    uint4 rotary[4], spare[4];
    float squares[2] = {};
    source.load_chunk(rotary, kChunks - 1);
    if (kParked > 1) source.load_chunk(spare, kHeld);
    angles.apply(rotary, squares);
    pin(squares);
    if (kParked > 1) parked.store_chunk(spare, 0);
    parked.store_chunk(rotary, kParked - 1);
#pragma unroll
    for (int k = 0; k < 4 * kHeld; ++k) held_[k] = source.load(k);
    fence_async();  // enough, since a warp's wgmma reads only the warp's own rows
    release();

    RowDots dots;
#pragma unroll
    for (int k = 0; k < kSteps - 4; ++k) {
      const uint4 pairs = k < 4 * kHeld ? held_[k] : spare[k % 4];
      dots.add(k, pairs, pairs);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float mean = row_sum(squares[h] + dots.share(h)) / kChannels;
      factor[h] = norm.enabled ? rsqrtf(mean + norm.eps) : 1;
    }
  }

  __device__ uint32_t rotated_chunk() const { return parking_ + (kParked - 1) * kChunkBytes; }

  // Step k of dots = q · keysᵀ.
  template <int kCount>
  __device__ void dot(float (&dots)[kCount], AlongSum keys, int k) const {
    if (k < 4 * kHeld) {
      wgmma<Element, 2 * kCount>(dots, held_[k], keys, k, k > 0);
    } else {
      wgmma<Element, 2 * kCount>(dots, AlongSum(parking_, kChunkBytes), keys.after_chunks(kHeld), k - 4 * kHeld, true);
    }
  }

  float factor[2];  // the norm's, for each row

 private:
  uint4 held_[4 * kHeld];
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

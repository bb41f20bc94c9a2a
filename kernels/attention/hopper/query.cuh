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

  __device__ void prefetch(const Tile& tile, const Geometry& geometry) const {
    if (pairs == 0) return;
#pragma unroll 1
    for (int token = tile.token(0, geometry); token <= tile.token(kTileRows, geometry); ++token) {
      prefetch_line(cos + int64_t(token) * pairs);
      prefetch_line(sin + int64_t(token) * pairs);
    }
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
struct Angles {
  __device__ Angles(const Rope& rope, const Tile& tile, const Geometry& geometry) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const TokenAngles angles = rope.of(tile.token(tile_row(h), geometry));
#pragma unroll
      for (int j = 0; j < kChunk / 8; ++j) of_pair[2 * j + h] = angles[j];
    }
  }

  __device__ void apply(uint32_t* pairs) const {
#pragma unroll
    for (int i = 0; i < kChunkPairs; ++i) {
      const float2 turned = turn(unpack(pairs[i]), of_pair[i]);
      pairs[i] = pack(turned.x, turned.y);
    }
  }

  float2 of_pair[kChunkPairs];
};

struct Norm {
  bool enabled;
  float eps;
};

// The left operand of the logits. From registers it takes half the shared memory traffic, and its
// slot is free for the next load at once. The chunks that do not fit are parked in shared memory.
class Query {
 public:
  static constexpr int kHeld = kChunks < 6 ? kChunks : 6, kParked = kChunks - kHeld;
  static constexpr int kParkedChunkBytes = kTileRows * kLineBytes;
  using Parking = uint8_t[2][kParkedChunkBytes];

  // `lines` is the first line of the warp's 16 rows.
  __device__ Query(uint32_t lines, int chunk_bytes, const Angles& angles, const Norm& norm, Parking& parking)
      : parked_(shared_address(parking)) {
    float2 squares[2] = {};
    const auto read = [&](uint32_t* target, int chunk) {
      load_chunk(target, lines + chunk * chunk_bytes);
#pragma unroll
      for (int i = 0; i < kChunkPairs; ++i) {
        const float2 x = unpack(target[i]);
        squares[i % 2].x += x.x * x.x, squares[i % 2].y += x.y * x.y;
      }
    };
#pragma unroll
    for (int chunk = 0; chunk < kParked; ++chunk) {
      uint32_t passing[kChunkPairs];
      read(passing, chunk);
      store_chunk(parked_ + chunk * kParkedChunkBytes + 16 * warp_in_group() * kLineBytes, passing);
    }
#pragma unroll
    for (int chunk = 0; chunk < kHeld; ++chunk) read(pairs + chunk * kChunkPairs, kParked + chunk);
    angles.apply(last_chunk());
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float mean = row_sum(squares[h].x + squares[h].y) / kChannels;
      factor[h] = norm.enabled ? rsqrtf(mean + norm.eps) : 1;
    }
    fence_async();  // enough, since a warp's wgmma reads only the warp's own rows
  }

  __device__ uint32_t* last_chunk() { return pairs + (kHeld - 1) * kChunkPairs; }

  // Step k of dots = q · keysᵀ.
  template <int kCount>
  __device__ void dot(float (&dots)[kCount], AlongSum keys, int k) const {
    if (k < 4 * kParked) {
      wgmma<Element, 2 * kCount>(dots, AlongSum(parked_, kParkedChunkBytes), keys, k, k > 0);
    } else {
      wgmma<Element, 2 * kCount>(dots, pairs + 4 * (k - 4 * kParked), keys, k, k > 0);
    }
  }

  uint32_t pairs[kHeld * kChunkPairs];
  float factor[2];  // the norm's, for each row

 private:
  uint32_t parked_;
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

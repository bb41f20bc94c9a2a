// The options of a call, as the attention kernels read them.
#pragma once

#include "attention/shared/hopper/tile.cuh"
#include "common/sm90/rope.cuh"

namespace c128::attention {

struct Params {
  Tiles tiles;
  Geometry geometry;
  Rope rope;
  Norm norm;
  float scale;
  const float* sink;  // [H], or null

  static Params from(const Record& r, int heads, Tiles tiles = {}) {
    return {.tiles = tiles,
            .geometry = {Divisor(heads), Divisor(r.number("ratio")), r.number("window"),
                         r.data<const int32_t>("indices"), Divisor(r.size("indices", 1, 1))},
            .rope = Rope::from(r),
            .norm = Norm::from(r),
            .scale = r.number<float>("scale"),
            .sink = r.data<const float>("sink")};
  }

  __device__ bool normalizes() const { return kWindowed && norm.enabled; }
  __device__ bool rotates() const { return kWindowed && rope.pairs > 0; }

  __device__ float sink_of(int row) const {
    return sink ? sink[row - row / geometry.heads * geometry.heads.value] : -INFINITY;
  }
};

// Brings a tile's angles into L1. A whole warp calls this.
__device__ inline void prefetch_angles(const Rope& rope, const Tile& tile,
                                       const Geometry& geometry) {
  const int64_t first = int64_t(tile.token(0, geometry)) * rope.pairs;
  const int count = (tile.token(kTileRows, geometry) + 1) * int64_t(rope.pairs) - first;
#pragma unroll 1
  for (int i = lane(); i < count; i += 32)
    prefetch_to_l1(rope.cos + first + i), prefetch_to_l1(rope.sin + first + i);
}

// Brings a tile's lists into L2. A whole warp calls this.
__device__ inline void prefetch_lists(const Tile& tile, const Geometry& geometry) {
  const int32_t* first =
      geometry.lists + int64_t(tile.token(0, geometry)) * geometry.list_size.value;
#pragma unroll 1
  for (int place = 32 * lane(); kListed && place < tile.keys.entry_count; place += 32 * 32) {
    prefetch_line(first + place);
  }
}

// Rotates the last chunk of an accumulator back.
__device__ inline void rotate_back(float* chunk, const Rope& rope, const Tile& tile,
                                   const Geometry& geometry) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const TokenAngles angles = rope.of(tile.token(tile_row(h), geometry));
#pragma unroll
    for (int j = 0; j < kChunk / 8; ++j) {
      float* x = chunk + 4 * j + 2 * h;
      const float2 by = angles[j], rotated = rotate_pair({x[0], x[1]}, {by.x, -by.y});
      x[0] = rotated.x, x[1] = rotated.y;
    }
  }
}

}  // namespace c128::attention

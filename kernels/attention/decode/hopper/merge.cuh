// Joins the parts of the tiles that were split, and zeroes the padding.
#pragma once

#include "attention/decode/hopper/splits.cuh"

namespace c128::attention::decode::merge {

constexpr int kThreads = 256;
constexpr int kRowThreads = kChannels / 8;
constexpr int kRows = kThreads / kRowThreads;  // that a block takes at a time

struct Arguments {
  const Split* splits;
  Divisor token_tiles;
  int heads;
  const uint4* parts;  // [parts, 64, D], each divided by its own softmax's sum
  const float* part_lse;
  uint4* out;
  float* lse;
};

// A part's weight in the merged result. A sink may make `lse` infinite.
__device__ inline float weight(float lse, float top) {
  return fast_exp2((lse == top ? 0 : lse - top) * kLog2e);
}

// Eight channels of a row. The loads of kBatch parts are in flight together.
template <int kBatch>
__device__ void merge_row(const Arguments& a, Split split, int tile_row, int64_t row) {
  const int piece = threadIdx.x % kRowThreads;
  float top = -INFINITY, total = 0;
  float2 sum[4] = {};
  for (int first = 0; first < split.parts; first += kBatch) {
    uint4 parts[kBatch];
    float lse[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int source =
          (split.first_part + min(first + j, split.parts - 1)) * kTileRows + tile_row;
      lse[j] = a.part_lse[source], parts[j] = a.parts[source * kRowThreads + piece];
    }
    __syncwarp(__activemask());  // or ptxas moves each load down to its use
    const float last_top = top;
#pragma unroll
    for (const float x : lse) top = fmaxf(top, x);
    const float rescale = weight(last_top, top);
    total *= rescale;
#pragma unroll
    for (float2& x : sum) x.x *= rescale, x.y *= rescale;
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const float by = weight(first + j < split.parts ? lse[j] : -INFINITY, top);
      total += by;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 x = unpack((&parts[j].x)[i]);
        sum[i].x += by * x.x, sum[i].y += by * x.y;
      }
    }
  }
  const float by = split.parts > 0 ? 1 / total : 0;
  const auto pair = [&](int i) { return pack(sum[i].x * by, sum[i].y * by); };
  a.out[row * kRowThreads + piece] = {pair(0), pair(1), pair(2), pair(3)};
  if (piece == 0) a.lse[row] = split.parts > 0 ? top + __logf(total) : 0;
}

// The grid is (tiles, shares of a tile's rows).
__global__ void __launch_bounds__(kThreads, 3) kernel(const Arguments a) {
  await_earlier_kernels();
  admit_next_kernel();
  const int tile = blockIdx.x, token = tile / a.token_tiles;
  const int head = (tile - token * a.token_tiles.value) * kTileRows;
  const Split split = a.splits[tile];
  if (split.parts == 1) return;
  for (int row = blockIdx.y * kRows + threadIdx.x / kRowThreads;
       row < min(kTileRows, a.heads - head); row += gridDim.y * kRows) {
    const int64_t target = int64_t(token) * a.heads + head + row;
    split.parts > 2 ? merge_row<9>(a, split, row, target) : merge_row<2>(a, split, row, target);
  }
}

}  // namespace c128::attention::decode::merge

// The online softmax of a thread's two rows, in base 2.
//
// Weights are relative to `max_logit`, which starts as the first block's largest logit. It rises
// only when a later weight would overflow, so most blocks need no maximum and no rescaling.
#pragma once

#include <cfloat>

#include "attention/shared/hopper/tile.cuh"
#include "common/sm90/logit.cuh"

namespace c128::attention {

// Stores weights transposed: a line per key, and in it the tile's 64 rows.
class WeightWriter {
 public:
  __device__ WeightWriter()
      : offset_(swizzled(lane() / 16 * 8 + lane() % 8, 2 * warp_in_group() + lane() / 8 % 2)) {}

  // Keys 16k to 16k + 15, from 8 elements of an accumulator.
  __device__ void store(uint32_t lines, int k, const float* w) const {
    store_transposed(lines + offset_ + k * 16 * kLineBytes,
                     {pack(w[0], w[1]), pack(w[2], w[3]), pack(w[4], w[5]), pack(w[6], w[7])});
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

class Softmax {
 public:
  // The sink is a first logit, which may be infinite.
  __device__ void start(int h, float sink) {
    max_logit[h] = sink * kLog2e < -FLT_MAX ? -FLT_MAX : sink * kLog2e;
    sum_[h] = 0.25f;
  }

  // Sets the factors that turn each row's dots into logits.
  __device__ void set_scale(float2 factors, float scale) {
    scale_[0] = factors.x * (scale * kLog2e), scale_[1] = factors.y * (scale * kLog2e);
  }

  // Calls store(k, weights) for each 16 keys, and again if the maximum has to rise. Returns the
  // factor by which the earlier weights must be rescaled.
  template <int kCount, class Store>
  __device__ float2 add(const float (&dots)[kCount], bool first, Store store) {
    constexpr float kLimit = 16384;  // within fp16
    float rescale[2] = {1, 1}, added[2] = {INFINITY, INFINITY};
#pragma unroll 1
    for (bool raising = first;; raising = true) {
      if (raising) {
#pragma unroll
        for (int h = 0; h < 2; ++h) rescale[h] = raise(dots, h, row_max(added[h]) > kLimit);
      }
      added[0] = added[1] = 0;
#pragma unroll
      for (int k = 0; k < kCount / 8; ++k) {
        float weights[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int h = row_half(i);
          added[h] += weights[i] = fast_exp2(logit(dots[8 * k + i], scale_[h], max_logit[h]));
        }
        store(k, weights);
      }
      if (raising || !__any_sync(kWholeWarp, fmaxf(added[0], added[1]) > kLimit)) break;
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) sum_[h] = sum_[h] * rescale[h] + added[h];
    return {rescale[0], rescale[1]};
  }

  __device__ float2 total() const { return {row_sum(sum_[0]), row_sum(sum_[1])}; }

  float max_logit[2];

 private:
  // Each row decides for itself, so that its bits do not depend on the rest of the tile.
  template <int kCount>
  __device__ float raise(const float (&dots)[kCount], int h, bool needed) {
    float even = -INFINITY, odd = -INFINITY;
#pragma unroll
    for (int i = 2 * h; i < kCount; i += 4) {
      even = fmaxf(even, dots[i]), odd = fmaxf(odd, dots[i + 1]);
    }
    const float largest = logit(row_max(fmaxf(even, odd)), scale_[h]);
    const bool rises = needed && largest > max_logit[h];
    const float rescale = rises ? fast_exp2(max_logit[h] - largest) : 1;
    if (rises) max_logit[h] = largest;
    return rescale;
  }

  float sum_[2];  // of this thread's columns
  float scale_[2] = {};
};

}  // namespace c128::attention

// The running softmax of a thread's two rows, in base 2.
//
// Weights are taken against `top`, the largest logit of the first block. It rises only when a later
// weight would overflow, so most blocks need neither a maximum nor a rescaling of the sum so far.
#pragma once

#include <cfloat>

#include "attention/shared/hopper/fragment.cuh"

namespace c128::attention {

class Softmax {
 public:
  // The sink is a first logit, which may be infinite.
  __device__ void start(int h, float sink) {
    top[h] = sink * kLog2e < -FLT_MAX ? -FLT_MAX : sink * kLog2e;
    sum_[h] = 0.25f;
  }

  // What turns each row's dots into logits.
  __device__ void set_scale(float2 factors, float scale) {
    scale_[0] = factors.x * (scale * kLog2e), scale_[1] = factors.y * (scale * kLog2e);
  }

  // Hands the weights of each 16 keys to store(k, weights), perhaps twice. Returns the factor that
  // the earlier weights shrink by.
  template <int kCount, class Store>
  __device__ float2 add(const float (&dots)[kCount], bool first, Store store) {
    constexpr float kLimit = 16384;  // within fp16
    float shrink[2] = {1, 1}, added[2] = {INFINITY, INFINITY};
#pragma unroll 1
    for (bool raising = first;; raising = true) {
      if (raising) {
#pragma unroll
        for (int h = 0; h < 2; ++h) shrink[h] = raise(dots, h, row_max(added[h]) > kLimit);
      }
      added[0] = added[1] = 0;
#pragma unroll
      for (int k = 0; k < kCount / 8; ++k) {
        float weights[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int h = row_half(i);
          added[h] += weights[i] = fast_exp2(fmaf(dots[8 * k + i], scale_[h], -top[h]));
        }
        store(k, weights);
      }
      if (raising || !__any_sync(kWholeWarp, fmaxf(added[0], added[1]) > kLimit)) break;
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) sum_[h] = sum_[h] * shrink[h] + added[h];
    return {shrink[0], shrink[1]};
  }

  __device__ float2 total() const { return {row_sum(sum_[0]), row_sum(sum_[1])}; }

  float top[2];

 private:
  // Each row decides for itself, so that its bits do not depend on the rest of the tile.
  template <int kCount>
  __device__ float raise(const float (&dots)[kCount], int h, bool needed) {
    float even = -INFINITY, odd = -INFINITY;
#pragma unroll
    for (int i = 2 * h; i < kCount; i += 4) {
      even = fmaxf(even, dots[i]), odd = fmaxf(odd, dots[i + 1]);
    }
    const float largest = row_max(fmaxf(even, odd)) * scale_[h];
    const bool rises = needed && largest > top[h];
    const float shrink = rises ? fast_exp2(top[h] - largest) : 1;
    if (rises) top[h] = largest;
    return shrink;
  }

  float sum_[2];  // of this thread's columns
  float scale_[2] = {};
};

}  // namespace c128::attention

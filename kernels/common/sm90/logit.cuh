// How a dot product of q and a key becomes a logit, and the derivative of that. Every Hopper kernel
// that computes attention's weights calls these.
#pragma once

#include "common/cuda.cuh"

namespace c128::sm90 {

// The logit less `offset`. `scale` holds the norm's factor, and log2(e) for a logit in base 2.
__device__ inline float logit(float dot, float scale, float offset = 0) {
  return fmaf(dot, scale, -offset);
}

// What the backward knows of a row of the logits.
struct RowLogits {
  // A row that gets no weights.
  __device__ static RowLogits none() { return {0, INFINITY, 0}; }

  // `delta` is grad_out · out − grad_lse.
  __device__ static RowLogits of(float scale, float lse, float delta) {
    return {scale, lse * kLog2e, scale * delta};
  }

  __device__ float weight(float dot) const { return fast_exp2(logit(dot, scale * kLog2e, lse2)); }

  // The gradient of a dot product, given that of its weight.
  __device__ float grad_dot(float weight, float grad_weight) const {
    return weight * (grad_weight * scale - scaled_delta);
  }

  float scale, lse2, scaled_delta;
};

// A row's term of the sink's gradient. An infinite sink that has all the weight equals `lse`.
__device__ inline float grad_sink(float sink, float lse, float delta) {
  return -delta * (sink >= lse ? 1 : fast_exp2((sink - lse) * kLog2e));
}

}  // namespace c128::sm90

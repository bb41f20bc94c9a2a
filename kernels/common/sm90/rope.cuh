// The query's norm and RoPE, as a thread of a warpgroup sees them. The rotary channels all lie in
// the last chunk.
#pragma once

#include "common/sm90/fragment.cuh"

namespace c128::sm90 {

__device__ inline float2 rotate_pair(float2 x, float2 angle) {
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

  static Rope from(const Record& r) {
    return {r.data<const float>("cos"), r.data<const float>("sin"), r.size("cos", 1, 0)};
  }

  __device__ TokenAngles of(int token) const {
    const int unrotated = kChunk / 2 - pairs - lane() % 4;
    const int64_t first = int64_t(token) * pairs - unrotated;
    return {cos + first, sin + first, unrotated};
  }
};

struct Norm {
  bool enabled;
  float eps;

  // The factor of a row with this sum of squares, after the row was multiplied by `gain`.
  __device__ float factor(float squares, float gain = 1) const {
    return rsqrtf(squares / kChannels + eps * gain * gain);
  }

  static Norm from(const Record& r) {
    return r.has("q_norm_eps") ? Norm{true, r.number<float>("q_norm_eps")} : Norm{};
  }
};

}  // namespace c128::sm90

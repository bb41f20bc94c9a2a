// What the backward's first kernel takes, whichever of the two it is: `grad_q` or `grad_listed`.
#pragma once

#include "attention/shared/hopper/params.cuh"
#include "attention/shared/hopper/scratch.cuh"
#include "common/sm90/logit.cuh"

namespace c128::attention {

constexpr bool kIsHalf = std::is_same_v<Element, __half>;

// The scale and the norm's factor go into the logits' gradient, so that the products take q as it
// is. fp16 has no range for that factor. There q is first multiplied by its power of two, the gain,
// which is exact, and the gradient of q by the same at the end.
__device__ inline float gain_of(float norm, bool is_live) {
  return kIsHalf && is_live ? __uint_as_float(__float_as_uint(norm) & 0x7f800000) : 1;
}

struct BackwardArguments {
  static BackwardArguments from(const Tensor& q, const Record& r, const Params& params,
                                const Scratch& scratch = {}) {
    return {.params = params,
            .scratch = scratch,
            .q_rows = data<const Element>(q),
            .grad_out_rows = r.data<const Element>("grad_out"),
            .out_rows = r.data<const Element>("out"),
            .lse = r.data<const float>("lse"),
            .grad_lse = r.data<const float>("grad_lse"),
            .sink_terms = r.data<float>("sink_terms")};
  }

  // Brings a tile's small inputs into L1. A whole warp calls this.
  __device__ void prefetch(const Tile& tile) const {
    prefetch_lists(tile, params.geometry);
    prefetch_angles(params.rope, tile, params.geometry);
    const int row = tile.row + min(2 * lane(), tile.rows - 1);
    prefetch_to_l1(lse + row);
    if (grad_lse) prefetch_to_l1(grad_lse + row);
  }

  Params params;
  Scratch scratch;
  const Element *q_rows, *grad_out_rows, *out_rows;
  const float* lse;
  const float* grad_lse;  // or null
  float* sink_terms;      // [N·H]: each row's part of the sink's gradient; or null
};

}  // namespace c128::attention

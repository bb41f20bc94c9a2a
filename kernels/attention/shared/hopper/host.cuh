// Turns a launcher's tensors into what the attention and decode kernels take.
#pragma once

#include "attention/shared/hopper/params.cuh"

namespace c128::attention {

// The options that compressed and decode attention share.
struct Options {
  OptionalTensor sink, cos, sin;
  int ratio, window;
  double scale;
  tvm::ffi::Optional<double> q_norm_eps;
  OptionalTensor indices;

  Params params(const Tensor& q, Tiles tiles = {}) const {
    const auto width = [](const OptionalTensor& x, int otherwise) {
      return x.has_value() ? int(x.value().size(1)) : otherwise;
    };
    return {.tiles = tiles,
            .geometry = {Divisor(q.size(1)), Divisor(ratio), window, data<const int32_t>(indices),
                         Divisor(width(indices, 1))},
            .rope = {data<const float>(cos), data<const float>(sin), width(cos, 0)},
            .norm = {q_norm_eps.has_value(), float(q_norm_eps.value_or(0))},
            .scale = float(scale),
            .sink = data<const float>(sink)};
  }
};

}  // namespace c128::attention

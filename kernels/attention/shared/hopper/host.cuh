// Turns a launcher's tensors into what the attention and decode kernels take.
#pragma once

#include "attention/shared/hopper/query.cuh"

namespace c128::attention {

// Of a matrix, or of a contiguous tensor seen as one.
template <class Map>
Map map_of(const Tensor& tensor) {
  const int64_t channels = tensor.size(-1);
  return Map(data<const Element>(tensor), tensor.numel() / channels, channels,
             tensor.ndim() == 2 && tensor.size(0) > 1 ? tensor.stride(0) : channels);
}

// An op's inputs after the table.
struct Options {
  OptionalTensor sink, cos, sin;
  int ratio, window;
  double scale;
  tvm::ffi::Optional<double> q_norm_eps;
  OptionalTensor indices;

  Problem problem(const Tensor& q, Tiles tiles = {}) const {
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

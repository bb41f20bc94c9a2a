// The host's side of the Hopper decode kernels. `cuda.py` shapes the tensors.
#include <algorithm>

#include "attention/decode/hopper/decode.cuh"
#include "attention/decode/hopper/merge.cuh"
#include "attention/shared/hopper/host.cuh"

namespace c128::attention::decode {
namespace {

Pool pool_of(const OptionalTensor& pool) {
  using Stored = std::conditional_t<kFp8, uint8_t, Element>;
  TVM_FFI_CHECK(!pool.has_value() || pool.value().numel() * sizeof(Stored) ==
                                         pool.value().size(0) * Pool::kPageBytes,
                ValueError)
      << "a pool's pages do not fit the channels of q";
  return {reinterpret_cast<const uint8_t*>(data<const Stored>(pool))};
}

// The scratch is `splits` [tiles, 2], `parts` [blocks, 64, D] and `part_lse` [blocks, 64].
void run(Tensor q, Tensor window_pool, OptionalTensor entry_pool, Tensor table,
         OptionalTensor pages, int ring, OptionalTensor sink, OptionalTensor cos,
         OptionalTensor sin, int ratio, int window, double scale,
         tvm::ffi::Optional<double> q_norm_eps, OptionalTensor indices, bool may_split,
         Tensor splits, Tensor parts, Tensor part_lse, Tensor out, Tensor lse) {
  const Options options{sink, cos, sin, ratio, window, scale, q_norm_eps, indices};
  const Stream stream(q);
  const int heads = q.size(1), blocks = parts.size(0);
  const Step step{.table = as_table(table),
                  .token_tiles = Divisor(ceil_div(heads, kTileRows)),
                  .tiles = int(splits.size(0)),
                  .has_entries = entry_pool.has_value() && pages.has_value(),
                  .may_split = may_split,
                  .splits = reinterpret_cast<Split*>(data<int32_t>(splits))};
  const Tensor paged =
      step.has_entries && entry_pool.value().numel() ? entry_pool.value() : window_pool;
  stream.launch(kernel<Decode>, {blocks, kThreads, sizeof(Decode::Shared), /*starts_early=*/true},
                DecodeArguments{
                    .q = map_of<SlotMap>(q),
                    .out = {map_of<Accumulator::WarpMap>(out), map_of<Accumulator::WarpMap>(parts)},
                    .lse = {data<float>(lse), data<float>(part_lse)},
                    .params = options.params(q),
                    .step = step,
                    .pools = {pool_of(window_pool), pool_of(entry_pool)},
                    .entry_pages = PageMap(pool_of(paged), paged.size(0)),
                    .pages = data<const int32_t>(pages),
                    .ring = Divisor(ring),
                    .q_rows = data<const Element>(q)});

  const int shares = std::clamp(3 * blocks / step.tiles, 1, kTileRows / merge::kRows);
  stream.launch(merge::kernel,
                {dim3(step.tiles, shares), merge::kThreads, 0, /*starts_early=*/true},
                merge::Arguments{.splits = step.splits,
                                 .token_tiles = step.token_tiles,
                                 .heads = heads,
                                 .parts = reinterpret_cast<const uint4*>(data<Element>(parts)),
                                 .part_lse = data<float>(part_lse),
                                 .out = reinterpret_cast<uint4*>(data<Element>(out)),
                                 .lse = data<float>(lse)});
}

}  // namespace
}  // namespace c128::attention::decode

TVM_FFI_DLL_EXPORT_TYPED_FUNC(forward, c128::attention::decode::run);

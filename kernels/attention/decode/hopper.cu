// The host's side of the Hopper decode kernels. `cuda.py` shapes the tensors.
#include <algorithm>

#include "attention/decode/hopper/decode.cuh"
#include "attention/decode/hopper/merge.cuh"

namespace c128::attention::decode {
namespace {

Pool pool_of(const Tensor& pool) {
  using Stored = std::conditional_t<kFp8, uint8_t, Element>;
  C128_CHECK(pool.numel() * sizeof(Stored) == pool.size(0) * Pool::kPageBytes, ValueError,
             "a pool's pages do not fit the channels of q");
  return {reinterpret_cast<const uint8_t*>(data<const Stored>(pool))};
}

// The scratch is `splits` [tiles, 2], `parts` [blocks, 64, D] and `part_lse` [blocks, 64].
void run(Tensor q, Record::Fields fields) {
  const Record r{fields};
  const Tensor window_pool = r.tensor("window_pool"), out = r.tensor("out"), lse = r.tensor("lse");
  const Tensor splits = r.tensor("splits"), parts = r.tensor("parts"),
               part_lse = r.tensor("part_lse");
  const Stream stream(q);
  const int heads = q.size(1), blocks = parts.size(0);
  const bool is_deterministic = r.number<bool>("is_deterministic");
  const Step step{.table = as_table(r.tensor("table")),
                  .token_tiles = Divisor(ceil_div(heads, kTileRows)),
                  .tiles = int(splits.size(0)),
                  .has_entries = r.has("entry_pool") && r.has("pages"),
                  .splits = reinterpret_cast<Split*>(data<int32_t>(splits)),
                  .may_split = !is_deterministic,
                  .tile_tokens = is_deterministic && kTileRows % heads == 0 ? kTileRows / heads : 1,
                  .least_window = is_deterministic ? kTileRows : 0};
  // Any pool will do for entries that no tile loads.
  const Tensor paged = r.size("entry_pool", 0, 0) ? r.tensor("entry_pool") : window_pool;
  stream.launch(kernel<Decode>, {blocks, kThreads, sizeof(Decode::Shared), /*starts_early=*/true},
                DecodeArguments{
                    .q = map_of<SlotMap>(q),
                    .out = {map_of<Accumulator::WarpMap>(out), map_of<Accumulator::WarpMap>(parts)},
                    .lse = {data<float>(lse), data<float>(part_lse)},
                    .params = Params::from(r, heads),
                    .step = step,
                    .pools = {pool_of(window_pool), pool_of(paged)},
                    .entry_pages = PageMap(pool_of(paged), paged.size(0)),
                    .pages = r.data<const int32_t>("pages"),
                    .ring = Divisor(r.number("ring")),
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

C128_EXPORT(forward, c128::attention::decode::run);

// The host's side of the Hopper attention kernels. `cuda.py` shapes the tensors and sizes the
// scratch.
#include <algorithm>

#include "attention/compressed/hopper/forward.cuh"
#include "attention/compressed/hopper/grad_keys.cuh"
#include "attention/compressed/hopper/grad_listed.cuh"
#include "attention/compressed/hopper/grad_q.cuh"
#include "attention/compressed/hopper/plan.cuh"
#include "attention/shared/hopper/host.cuh"

namespace c128::attention {
namespace {

// The inputs of the forward, which the backward takes too.
struct Call {
  Tensor q, kv;
  OptionalTensor entries;
  Tensor table;
  Options options;
  Tensor tiles;

  int tile_count() const { return tiles.size(0); }
  Tile* tile_data() const { return reinterpret_cast<Tile*>(data<int32_t>(tiles)); }

  // Any matrix will do for entries that no tile loads.
  Tensor entries_or_kv() const {
    return entries.has_value() && entries.value().numel() ? entries.value() : kv;
  }

  Matrix entry_matrix() const {
    return {data<const Element>(entries_or_kv()), int(entries_or_kv().stride(0))};
  }

  Params params() const { return options.params(q, {tile_data(), 0, tile_count()}); }

  void plan(const Stream& stream, Element* rows_to_clear, float* numbers_to_clear) const {
    TVM_FFI_ICHECK_EQ(tiles.size(1) * sizeof(int32_t), sizeof(Tile));
    const plan::Arguments arguments{
        .table = as_table(table),
        .geometry = params().geometry,
        .tokens = int(q.size(0)),
        .key_rows = int(kv.size(0)),
        .entry_rows = entries.has_value() ? int(entries.value().size(0)) : -1,
        .tiles = tile_data(),
        .tile_count = tile_count(),
        .rows_to_clear = rows_to_clear,
        .numbers_to_clear = numbers_to_clear};
    stream.launch(plan::kernel, {ceil_div(tile_count(), plan::kThreads / 32), plan::kThreads},
                  arguments);
  }
};

void run_forward(Tensor q, Tensor kv, OptionalTensor entries, Tensor table, OptionalTensor sink,
                 OptionalTensor cos, OptionalTensor sin, int ratio, int window, double scale,
                 tvm::ffi::Optional<double> q_norm_eps, OptionalTensor indices, Tensor tiles,
                 Tensor out, Tensor lse) {
  using Map = SlotMap;
  using HalfMap = ForwardArguments::HalfMap;
  const Options options{sink, cos, sin, ratio, window, scale, q_norm_eps, indices};
  const Call call{q, kv, entries, table, options, tiles};
  const Stream stream(q);
  call.plan(stream, data<Element>(out), data<float>(lse));
  stream.launch(
      kernel<Forward>,
      {std::min(call.tile_count(), stream.multiprocessors()), kThreads, sizeof(Forward::Shared)},
      Forward::Arguments{.q = map_of<Map>(q),
                         .keys = {map_of<Map>(kv), map_of<Map>(call.entries_or_kv())},
                         .half_keys = {map_of<HalfMap>(kv), map_of<HalfMap>(call.entries_or_kv())},
                         .out = map_of<Accumulator::WarpMap>(out),
                         .params = call.params(),
                         .entries = call.entry_matrix(),
                         .q_rows = data<const Element>(q),
                         .lse = data<float>(lse)});
}

#if C128_LISTED
void add_listed(const Stream& stream, int entry_rows, const grad_listed::Arguments& a) {
  using namespace grad_listed;
  const Grid grid{(a.tiles.end - a.tiles.begin) * (kChannels / kWidth), kWarpgroup, sizeof(Shared)};
  if (!a.sums.exact) return stream.launch(grad_listed::kernel<Add>, grid, a);
  stream.launch(grad_listed::kernel<FindPeaks>, grid, a);
  stream.launch(grad_listed::kernel<AddExactly>, grid, a);
  stream.launch(settle, {entry_rows, kChannels}, a.sums);
}
#endif

// The scratch holds one pass: `factors` [tiles, 2, lines, 64], `rotated` [tiles, 2, 64, 64],
// `partials` [runs, partial rows, D] and `partial_keys` [runs, 4]. For `exact` and `peaks` see
// `grad_listed`.
void run_backward(Tensor q, Tensor kv, OptionalTensor entries, Tensor table, OptionalTensor sink,
                  OptionalTensor cos, OptionalTensor sin, int ratio, int window, double scale,
                  tvm::ffi::Optional<double> q_norm_eps, OptionalTensor indices, Tensor tiles,
                  Tensor grad_out, OptionalTensor grad_lse, Tensor out, Tensor lse, Tensor factors,
                  Tensor rotated, Tensor partials, Tensor partial_keys, int window_lines,
                  OptionalTensor exact, OptionalTensor peaks, Tensor grad_q, Tensor grad_keys,
                  OptionalTensor sink_terms) {
  const Options options{sink, cos, sin, ratio, window, scale, q_norm_eps, indices};
  const Call call{q, kv, entries, table, options, tiles};
  const Stream stream(q);
  call.plan(stream, data<Element>(grad_q), data<float>(sink_terms));

  const int entry_rows = grad_keys.size(0) - kv.size(0), partial_entries = kListed ? 0 : entry_rows;
  const int pass_tiles = factors.size(0), run_tiles = pass_tiles / partials.size(0),
            partial_rows = partials.size(1);
  const Scratch scratch{data<Element>(factors), window_lines, int(factors.size(2)),
                        data<Element>(rotated)};
  const grad_keys::Sums sums{.total = data<float>(grad_keys),
                             .key_rows = int(kv.size(0)),
                             .partials = data<float>(partials),
                             .window_rows = partial_rows - partial_entries,
                             .partial_rows = partial_rows,
                             .partial_keys = reinterpret_cast<Keys*>(data<int32_t>(partial_keys))};
  GradQ::Arguments of_q{.q = map_of<GradQ::HalfMap>(q),
                        .out = map_of<GradQ::HalfMap>(out),
                        .keys = {map_of<GradQ::Map>(kv), map_of<GradQ::Map>(call.entries_or_kv())},
                        .entries = call.entry_matrix(),
                        .grad_out = map_of<GradQ::TileMap>(grad_out),
                        .factors = map_of<RowMap<GradQ::kKeys, 1>>(factors),
                        .params = call.params(),
                        .scratch = scratch,
                        .prefetched = {data<const Element>(q), data<const Element>(grad_out),
                                       data<const Element>(out)},
                        .lse = data<const float>(lse),
                        .grad_lse = data<const float>(grad_lse),
                        .grad_q = data<Element>(grad_q),
                        .sink_terms = data<float>(sink_terms)};
  grad_keys::Arguments of_keys{
      .right = {map_of<grad_keys::Map>(q), map_of<grad_keys::Map>(grad_out)},
      .factors = map_of<grad_keys::Map>(factors),
      .run_tiles = run_tiles,
      .scratch = scratch,
      .sums = sums};
  const int key_blocks =
      ceil_div(sums.window_rows, grad_keys::kKeys) + ceil_div(partial_entries, grad_keys::kKeys);
  const int shares = ceil_div(key_blocks, grad_keys::kMostBlocks);

  for (int begin = 0; begin < call.tile_count(); begin += pass_tiles) {
    const int count = std::min(pass_tiles, call.tile_count() - begin),
              runs = ceil_div(count, run_tiles);
    of_q.params.tiles = of_keys.tiles = {call.tile_data(), begin, begin + count};
    stream.launch(kernel<GradQ>,
                  {std::min(count, stream.multiprocessors()), kThreads, sizeof(GradQ::Shared)},
                  of_q);
    stream.launch(grad_keys::kernel,
                  {dim3(kChunks / grad_keys::kConsumers, shares, runs), grad_keys::kThreads,
                   sizeof(grad_keys::Shared)},
                  of_keys);
    stream.launch(grad_keys::reduce,
                  {dim3(ceil_div(sums.window_rows + partial_entries * grad_keys::kPieces,
                                 grad_keys::kReduceWarps),
                        runs),
                   32 * grad_keys::kReduceWarps},
                  sums);
#if C128_LISTED
    add_listed(
        stream, entry_rows,
        {.right = {of_keys.right[0], of_keys.right[1]},
         .factors = of_keys.factors,
         .tiles = of_keys.tiles,
         .geometry = of_q.params.geometry,
         .scratch = scratch,
         .sums = {sums.total + kv.size(0) * kChannels, data<double>(exact), data<float>(peaks)}});
#endif
  }
}

}  // namespace
}  // namespace c128::attention

TVM_FFI_DLL_EXPORT_TYPED_FUNC(forward, c128::attention::run_forward);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(backward, c128::attention::run_backward);

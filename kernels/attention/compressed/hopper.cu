// The host's side of the Hopper attention kernels. `cuda.py` shapes the tensors and sizes the
// scratch.
#include <algorithm>

#include "attention/compressed/hopper/grad_keys.cuh"
#include "attention/compressed/hopper/planner.cuh"
#include "attention/shared/hopper/forward.cuh"

#if C128_LISTED
#include "attention/shared/hopper/grad_listed.cuh"
#else
#include "attention/compressed/hopper/grad_q.cuh"
#endif

namespace c128::attention {
namespace {

// What the forward and the backward both take. Making one plans the tiles.
struct Call : plan::Batch {
  Call(const Tensor& q, const Record& r, const plan::Cleared& cleared)
      : Batch(q, r),
        stream(q),
        kv(r.tensor("kv")),
        entry_rows(r.size("entries", 0, -1)),
        entries(entry_rows > 0 ? r.tensor("entries") : kv) {
    plan::run(stream, *this, Planner{int(kv.size(0)), entry_rows}, cleared);
  }

  // A persistent kernel's blocks, for so many tiles.
  unsigned blocks(int count) const { return std::min(count, stream.multiprocessors()); }

  Stream stream;
  Tensor kv;
  int entry_rows;  // -1 without entries
  Tensor entries;  // or kv in their place, if there are none to load
};

void run_forward(Tensor q, Record::Fields fields) {
  using HalfMap = ForwardArguments::HalfMap;
  const Record r{fields};
  const Call call(q, r, {r.tensor("out"), r.data<float>("lse")});
  call.stream.launch(
      kernel<Forward>, {call.blocks(call.tile_count), kThreads, sizeof(Forward::Shared)},
      Forward::Arguments{.q = map_of<SlotMap>(q),
                         .keys = {map_of<SlotMap>(call.kv), map_of<SlotMap>(call.entries)},
                         .half_keys = {map_of<HalfMap>(call.kv), map_of<HalfMap>(call.entries)},
                         .out = map_of<Accumulator::WarpMap>(r.tensor("out")),
                         .params = call.params,
                         .entries = Matrix::of(call.entries),
                         .q_rows = data<const Element>(q),
                         .lse = r.data<float>("lse")});
}

// Returns a function that launches the backward's first kernel on a pass of tiles.
auto first_kernel(const Call& call, const Tensor& q, const Record& r,
                  const BackwardArguments& common) {
  const Tensor factors = r.tensor("factors");
#if C128_LISTED
  using namespace grad_listed;
  Arguments a = Arguments::from(q, r, common, call.entries);
  a.kv = map_of<SliceMap>(call.kv), a.factors = map_of<ChunkMap>(factors);
  return
      [&call, a](const Tiles& tiles) { run(call.stream, a, tiles, std::max(call.entry_rows, 0)); };
#else
  GradQ::Arguments a{common,
                     map_of<GradQ::HalfMap>(q),
                     map_of<GradQ::HalfMap>(r.tensor("out")),
                     {map_of<GradQ::Map>(call.kv), map_of<GradQ::Map>(call.entries)},
                     map_of<GradQ::TileMap>(r.tensor("grad_out")),
                     map_of<RowMap<GradQ::kKeys, 1> >(factors),
                     r.data<Element>("grad_q")};
  return [&call, a](const Tiles& tiles) mutable {
    a.params.tiles = tiles;
    const Grid grid{call.blocks(tiles.count()), kThreads, sizeof(GradQ::Shared)};
    call.stream.launch(kernel<GradQ>, grid, a);
  };
#endif
}

// Sums the gradient of the keys that are not listed, over one pass.
void launch_grad_keys(const Stream& stream, const grad_keys::Arguments& a) {
  using namespace grad_keys;
  const int runs = ceil_div(a.tiles.count(), a.run_tiles);
  const int window_rows = a.sums.window_rows, entry_rows = a.sums.partial_rows - window_rows;
  const int shares =
      ceil_div(ceil_div(window_rows, kKeys) + ceil_div(entry_rows, kKeys), kMostBlocks);
  stream.launch(grad_keys::kernel,
                {dim3(kChunks / kConsumers, shares, runs), grad_keys::kThreads, sizeof(Shared)}, a);
  const int warps = window_rows + entry_rows * kPieces;
  stream.launch(reduce, {dim3(ceil_div(warps, kReduceWarps), runs), 32 * kReduceWarps}, a.sums);
}

// The scratch holds one pass: `factors` [tiles, 2, lines, 64], `changed` [tiles, chunks, 64, 64],
// `partials` [runs, rows, D] and `partial_keys` [runs, 4].
void run_backward(Tensor q, Record::Fields fields) {
  const Record r{fields};
  const Call call(q, r, {r.tensor("grad_q"), r.data<float>("sink_terms")});

  const Tensor grad_out = r.tensor("grad_out"), factors = r.tensor("factors");
  const Tensor partials = r.tensor("partials");
  const int pass_tiles = factors.size(0), partial_rows = partials.size(1);
  const Scratch scratch{
      .factors = data<Element>(factors),
      .window_lines = r.number("window_lines"),
      .lines = int(factors.size(2)),
      .changed = r.data<Element>("changed"),
      .changed_chunks = {r.number("changed_of_q"), r.number("changed_of_grad_out")}};
  auto launch_first = first_kernel(call, q, r, BackwardArguments::from(q, r, call.params, scratch));
  grad_keys::Arguments of_keys{
      .right = {map_of<grad_keys::Map>(q), map_of<grad_keys::Map>(grad_out)},
      .factors = map_of<grad_keys::Map>(factors),
      .run_tiles = pass_tiles / int(partials.size(0)),
      .scratch = scratch,
      .sums = {.total = r.data<float>("grad_keys"),
               .key_rows = int(call.kv.size(0)),
               .partials = data<float>(partials),
               .window_rows = partial_rows - (kListed ? 0 : std::max(call.entry_rows, 0)),
               .partial_rows = partial_rows,
               .partial_keys = reinterpret_cast<Keys*>(r.data<int32_t>("partial_keys"))}};

  for (int begin = 0; begin < call.tile_count; begin += pass_tiles) {
    of_keys.tiles = call.pass(begin, std::min(begin + pass_tiles, call.tile_count));
    launch_first(of_keys.tiles);
    launch_grad_keys(call.stream, of_keys);
  }
}

}  // namespace
}  // namespace c128::attention

C128_EXPORT(forward, c128::attention::run_forward);
C128_EXPORT(backward, c128::attention::run_backward);

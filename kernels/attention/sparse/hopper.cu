// The host's side of sparse attention on Hopper. Its keys are the shared kernels' listed entries.
#include <algorithm>

#include "attention/shared/hopper/forward.cuh"
#include "attention/shared/hopper/grad_listed.cuh"
#include "attention/shared/hopper/plan.cuh"
#include "attention/sparse/order.cuh"

namespace c128::attention {
namespace {

// Gives each tile its tokens' lists. `plan.cuh` calls this.
struct Planner {
  Table kv_table;
  int key_rows;

  __device__ void check(const plan::Batch&, int index) const {
    const Sequence keys = kv_table[index];
    C128_DEVICE_ASSERT(
        min(keys.query_row, keys.length) >= 0 && keys.query_row + int64_t(keys.length) <= key_rows,
        "the batch does not fit kv");
  }

  __device__ void assign(const plan::Batch& batch, int index, Tile& tile) const {
    tile.keys.entry_row = kv_table[index].query_row;
    tile.sequence_keys = kv_table[index].length;
    batch.use_lists(tile);
    tile.keys.entry_count = max(tile.keys.entry_count, 1);  // every tile needs a block
  }
};

// What the forward and the backward both take. Making one plans the tiles, and first puts the lists
// in order if there is room for that and a sequence may be long.
struct Call : plan::Batch {
  Call(const Tensor& q, const Record& r, const plan::Cleared& cleared)
      : Batch(q, r), stream(q), kv(r.tensor("kv")) {
    const Planner planner{as_table(r.tensor("kv_table")), int(kv.size(0))};
    C128_CHECK(planner.kv_table.size == table.size, ValueError,
               "the two tables must have the same number of sequences");
    if (r.has("ordered") && kv.size(0) >= pace::kLeastRows) {
      const order::Arguments lists{table,
                                   planner.kv_table,
                                   params.geometry.lists,
                                   r.data<int32_t>("ordered"),
                                   tokens,
                                   params.geometry.list_size.value};
      stream.launch(order::kernel, {ceil_div(tokens, order::kThreads / 32), order::kThreads},
                    lists);
      params.geometry.lists = lists.ordered;
    }
    plan::run(stream, *this, planner, cleared);
  }

  Stream stream;
  Tensor kv;
};

void run_forward(Tensor q, Record::Fields fields) {
  const Record r{fields};
  const Call call(q, r, {r.tensor("out"), r.data<float>("lse")});
  const unsigned blocks = std::min(call.tile_count, call.stream.multiprocessors());
  call.stream.launch(kernel<Forward>, {blocks, kThreads, sizeof(Forward::Shared)},
                     Forward::Arguments{.q = map_of<SlotMap>(q),
                                        .out = map_of<Accumulator::WarpMap>(r.tensor("out")),
                                        .params = call.params,
                                        .entries = Matrix::of(call.kv),
                                        .q_rows = data<const Element>(q),
                                        .lse = r.data<float>("lse")});
}

void run_backward(Tensor q, Record::Fields fields) {
  using namespace grad_listed;
  const Record r{fields};
  const Call call(q, r, {r.tensor("grad_q"), r.data<float>("sink_terms")});
  const BackwardArguments common = BackwardArguments::from(q, r, call.params);
  run(call.stream, Arguments::from(q, r, common, call.kv), call.params.tiles, call.kv.size(0));
}

}  // namespace
}  // namespace c128::attention

C128_EXPORT(forward, c128::attention::run_forward);
C128_EXPORT(backward, c128::attention::run_backward);

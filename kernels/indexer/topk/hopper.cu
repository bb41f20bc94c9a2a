// The host's side of the indexer's selection on Hopper. `cuda.py` sizes the scratch.
#include "indexer/topk/rank.cuh"
#include "indexer/topk/select.cuh"

namespace c128::indexer {
namespace {

constexpr int kBlocksPerSm = 8;  // at least, since tiles differ in their work

// It works in passes of as many tokens as `ranks` has rows.
void run(Tensor q, Tensor keys, Tensor weights, Tensor table, OptionalTensor pages, int ratio,
         int entry_rows, Tensor ranks, Tensor indices) {
  const Stream stream(q);
  const Batch batch{as_table(table), ratio, entry_rows};
  const int k = indices.size(1), multiprocessors = stream.multiprocessors();
  for (int start = 0; start < q.size(0); start += ranks.size(0)) {
    const int tokens = std::min(ranks.size(0), q.size(0) - start);
    const Pass pass{batch,
                    start,
                    start + tokens,
                    k,
                    reinterpret_cast<uint32_t*>(data<int32_t>(ranks)),
                    int(ranks.size(1))};
    if (entry_rows > k) {
      const int tiles = tokens / rank::kTokens + batch.table.size + 1;
      const int splits = std::min(ceil_div(kBlocksPerSm * multiprocessors, std::min(tiles, tokens)),
                                  ceil_div(entry_rows, rank::kLeastShare * kBlockKeys));
      stream.launch(
          rank::kernel, {dim3(tiles, splits), rank::kThreads, sizeof(rank::Shared)},
          rank::Arguments{map_of<ChunkMap>(q), map_of<ChunkMap>(keys), pass,
                          data<const float>(weights), int(q.size(1)), data<const int32_t>(pages)});
    }
    // Small blocks spend less on their scans, but few of them would leave the card idle.
    const bool are_few = tokens <= 4 * multiprocessors;
    stream.launch(are_few ? select::kernel<1024> : select::kernel<128>,
                  {unsigned(tokens), are_few ? 1024u : 128u}, pass, data<int32_t>(indices));
  }
}

}  // namespace
}  // namespace c128::indexer

TVM_FFI_DLL_EXPORT_TYPED_FUNC(forward, c128::indexer::run);

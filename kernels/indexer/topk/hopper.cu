// The host's side of the indexer's selection on Hopper. `cuda.py` sizes the scratch.
#include <optional>

#include "indexer/topk/rank.cuh"
#include "indexer/topk/select.cuh"

namespace c128::indexer {
namespace {

constexpr int kBlocksPerSm = 8;  // at least, since tiles differ in their work

// In FP8 the kernel reads a pool of `key_pages.py`. Other keys are first rounded into `rounded`.
rank::Arguments arguments_of(const Stream& stream, const Tensor& q, const Record& r) {
  const auto with = [&](const ChunkMap& keys, const int32_t* pages, const uint8_t* pool) {
    return rank::Arguments{.q = map_of<rank::HeadMap>(q),
                           .keys = keys,
                           .weights = r.data<const float>("weights"),
                           .heads = int(q.size(1)),
                           .pages = pages,
                           .q_rows = data<const Element>(q),
                           .key_pool = pool};
  };
  const int32_t* pages = r.data<const int32_t>("pages");
  if (!rank::kFp8) return with(map_of<ChunkMap>(r.tensor("keys")), pages, nullptr);

  const Tensor pool = r.tensor(r.has("rounded") ? "rounded" : "keys");
  if (r.has("rounded")) {
    stream.launch(fp8::round_keys, {unsigned(pool.size(0)), kBlockKeys * fp8::kRowThreads},
                  r.data<const Element>("keys"), pages, r.number("entry_rows"),
                  data<uint8_t>(pool));
    pages = nullptr;
  }
  const uint8_t* bytes = data<const uint8_t>(pool);
  return with(ChunkMap(bytes, pool.size(0) * fp8::kPageLines, kChunk, kChunk), pages, bytes);
}

// Small blocks spend less on their scans. But few of them would leave the card idle, and so many of
// them run at once that long rows would not stay in L2 between the scans.
void launch_select(const Stream& stream, const Pass& pass, int32_t* indices) {
  const unsigned tokens = pass.stop - pass.start;
  if (tokens <= 4 * stream.multiprocessors()) {
    stream.launch(select::kernel<1024>, {tokens, 1024}, pass, indices);
  } else if (pass.batch.entry_rows / std::max(pass.batch.table.size, 1) > 8192) {
    stream.launch(select::kernel<256>, {tokens, 256}, pass, indices);
  } else {
    stream.launch(select::kernel<128>, {tokens, 128}, pass, indices);
  }
}

// It works in passes of as many tokens as `ranks` has room for.
void run(Tensor q, Record::Fields fields) {
  const Record r{fields};
  const Stream stream(q);
  const Tensor ranks = r.tensor("ranks"), indices = r.tensor("indices");
  const Batch batch{as_table(r.tensor("table")), r.number("ratio"), r.number("entry_rows")};
  const int k = indices.size(1);
  std::optional<rank::Arguments> ranking;  // none if every token takes all that it sees
  if (batch.entry_rows > k) ranking = arguments_of(stream, q, r);
  const bool shares_rows = r.number<bool>("shares_rows");
  const int64_t room = shares_rows ? q.size(0) : ranks.size(0);

  for (int start = 0; start < q.size(0); start += room) {
    const int tokens = std::min(room, q.size(0) - start);
    const Pass pass{batch,
                    start,
                    start + tokens,
                    k,
                    reinterpret_cast<uint32_t*>(data<int32_t>(ranks)),
                    int(ranks.size(0)),
                    int(ranks.size(1)),
                    shares_rows};
    if (ranking) {
      const int tiles = tokens / rank::kTokens + batch.table.size + 1;
      // The sequences of a decode are alike, so a few blocks too many would take a wave more.
      const int blocks = kBlocksPerSm * stream.multiprocessors(), busy = std::min(tiles, tokens);
      const int splits = std::min(shares_rows ? std::max(blocks / busy, 1) : ceil_div(blocks, busy),
                                  ceil_div(batch.entry_rows, rank::kLeastShare * kBlockKeys));
      ranking->pass = pass;
      stream.launch(rank::kernel, {dim3(tiles, splits), rank::kThreads, sizeof(rank::Shared)},
                    *ranking);
    }
    launch_select(stream, pass, data<int32_t>(indices));
  }
}

}  // namespace
}  // namespace c128::indexer

C128_EXPORT(forward, c128::indexer::run);

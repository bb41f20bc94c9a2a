// The host's side of the indexer's selection on Hopper. `cuda.py` sizes the scratch.
#include <optional>
#include <utility>

#include "indexer/topk/blocks.cuh"
#include "indexer/topk/candidates.cuh"
#include "indexer/topk/fused.cuh"
#include "indexer/topk/rank.cuh"
#include "indexer/topk/select.cuh"

namespace c128::indexer {
namespace {

constexpr int kBlocksPerSm = 8;  // at least, since tiles differ in their work

// The fused kernel does not split a tile, so its blocks need several each to end together. And one
// warp is slow to select from a long row.
constexpr int kLeastFusedTiles = 3, kMostFusedEntries = 4096;

// In FP8 the kernel reads a pool of `key_pages.py`. Other keys are first rounded into `rounded`.
rank::Arguments arguments_of(const Stream& stream, const Tensor& q, const Record& r) {
  const auto with = [&](const ChunkMap& keys, const int32_t* pages, const void* pool) {
    return rank::Arguments{.q = map_of<HeadMap>(q),
                           .keys = keys,
                           .weights = r.data<const float>("weights"),
                           .heads = int(q.size(1)),
                           .pages = pages,
                           .q_rows = data<const Element>(q),
                           .key_pool = static_cast<const uint8_t*>(pool)};
  };
  const int32_t* pages = r.data<const int32_t>("pages");
  if (!rank::kFp8) {
    return with(map_of<ChunkMap>(r.tensor("keys")), pages, r.data<const Element>("keys"));
  }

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

template <class Tiling>
void launch_tiles(const Stream& stream, const rank::Arguments& a) {
  const Pass& pass = a.pass;
  const int tokens = pass.stop - pass.start;
  const int tiles = rank::Tokens<rank::kTokens<Tiling>>::tiles(pass);
  // The sequences of a decode are alike, so a few blocks too many would take a wave more.
  const int blocks = kBlocksPerSm * stream.multiprocessors(), busy = std::min(tiles, tokens);
  const int splits =
      std::min(pass.shares_rows ? std::max(blocks / busy, 1) : ceil_div(blocks, busy),
               ceil_div(pass.batch.entry_rows, rank::kLeastShare * kBlockKeys));
  const Grid grid{dim3(tiles, splits), rank::kThreads<Tiling>, sizeof(rank::Shared<Tiling>)};
  stream.launch(rank::kernel<Tiling>, grid, a);
}

void launch_rank(const Stream& stream, const rank::Arguments& a, select::Entries) {
  const Pass& pass = a.pass;
  const bool is_decode = pass.start == 0 && pass.stop <= pass.batch.table.size;
  is_decode ? launch_tiles<rank::Decode>(stream, a) : launch_tiles<rank::Prefill>(stream, a);
}

void launch_rank(const Stream& stream, rank::Arguments a, const blocks::Columns& columns) {
  const Pass pass = std::exchange(a.pass, columns.of_entries(a.pass));
  launch_rank(stream, a, select::Entries{});
  const int tokens = pass.stop - pass.start;
  const int splits = std::min(ceil_div(kBlocksPerSm * stream.multiprocessors(), tokens),
                              ceil_div(columns.most(pass.batch.entry_rows), blocks::kThreads));
  stream.launch(blocks::kernel, {dim3(tokens, splits), blocks::kThreads}, pass, a.pass, columns);
}

void launch_rank(const Stream& stream, const rank::Arguments& a,
                 const candidates::Columns& columns) {
  const int shares = ceil_div(columns.most(a.pass.batch.entry_rows), candidates::kShare);
  const dim3 grid(a.pass.stop - a.pass.start, shares);
  stream.launch(candidates::kernel, {grid, kWarpgroup, sizeof(candidates::Shared)}, a, columns);
}

// Small blocks spend less on their scans. But few of them would leave the card idle, and so many of
// them run at once that long rows would not stay in L2 between the scans.
template <class Columns>
void launch_select(const Stream& stream, const Pass& pass, int32_t* indices, const Columns& columns,
                   bool follows_rank) {
  const unsigned tokens = pass.stop - pass.start;
  if (tokens <= 4 * stream.multiprocessors()) {
    stream.launch(select::kernel<1024, Columns>, {tokens, 1024, 0, follows_rank}, pass, indices,
                  columns);
  } else if (columns.most(pass.batch.entry_rows / std::max(pass.batch.table.size, 1)) > 8192) {
    stream.launch(select::kernel<256, Columns>, {tokens, 256}, pass, indices, columns);
  } else {
    stream.launch(select::kernel<128, Columns>, {tokens, 128}, pass, indices, columns);
  }
}

int fused_blocks(const Stream& stream) {
  return fused::Tiling::kResident * stream.multiprocessors();
}

// `all` is a pass over all the tokens. The scratch needs a row more than the blocks use. With 64
// heads the products take so long that selecting in between is up to 10% slower.
bool suits_fused(const Stream& stream, const Pass& all) {
  const int at_once = fused_blocks(stream) * fused::kTokens;
  return kHeads == 32 && !all.shares_rows && all.rows > at_once &&
         all.stop >= kLeastFusedTiles * at_once &&
         all.batch.entry_rows / std::max(all.batch.table.size, 1) <= kMostFusedEntries;
}

void launch_fused(const Stream& stream, rank::Arguments a, const Pass& all, int32_t* indices) {
  a.pass = all;
  const unsigned blocks = fused_blocks(stream);
  uint32_t* spare_row = all.ranks + int64_t(blocks) * fused::kTokens * all.pitch;
  const fused::TileScheduler scheduler{fused::Tokens::tiles(all), spare_row};
  stream.launch(fused::prepare, {ceil_div(all.stop, fused::kWarps), fused::kThreads}, all, indices,
                scheduler);
  stream.launch(fused::kernel, {blocks, fused::kThreads, sizeof(fused::Shared), true}, a, indices,
                scheduler);
}

uint32_t* as_ranks(const Tensor& scratch) {
  return reinterpret_cast<uint32_t*>(data<int32_t>(scratch));
}

// It works in passes of as many tokens as `ranks` has room for.
template <class Columns>
void choose_among(const Columns& columns, const Tensor& q, const Record& r) {
  const Stream stream(q);
  const Tensor ranks = r.tensor("ranks"), indices = r.tensor("indices");
  const Batch batch{as_table(r.tensor("table")), r.number("ratio"), r.number("entry_rows")};
  const int k = indices.size(1), rows = ranks.size(0), pitch = ranks.size(1);
  std::optional<rank::Arguments> ranking;  // none if every token takes all that it has
  if (columns.most(batch.entry_rows) > k) ranking = arguments_of(stream, q, r);
  const bool shares_rows = r.number<bool>("shares_rows");
  const auto pass_of = [&](int start, int stop) {
    return Pass{batch, start, stop, k, as_ranks(ranks), rows, pitch, shares_rows};
  };
  const Pass all = pass_of(0, q.size(0));
  if (std::is_same_v<Columns, select::Entries> && ranking && suits_fused(stream, all)) {
    return launch_fused(stream, *ranking, all, data<int32_t>(indices));
  }

  const int64_t room = shares_rows ? q.size(0) : rows;
  for (int start = 0; start < q.size(0); start += room) {
    const Pass pass = pass_of(start, std::min(start + room, q.size(0)));
    if (ranking) {
      ranking->pass = pass;
      launch_rank(stream, *ranking, columns);
    }
    launch_select(stream, pass, data<int32_t>(indices), columns, ranking.has_value());
  }
}

void run(Tensor q, Record::Fields fields) {
  const Record r{fields};
  if (!r.has("block_size")) return choose_among(select::Entries{}, q, r);
  const int size = r.number("block_size");
  if (r.has("candidates")) {
    const Tensor blocks = r.tensor("candidates");
    choose_among(candidates::Columns{data<const int32_t>(blocks), int(blocks.size(1)), size}, q, r);
  } else {
    const Tensor scratch = r.tensor("entry_ranks");
    choose_among(blocks::Columns{{}, size, as_ranks(scratch), int(scratch.size(1))}, q, r);
  }
}

}  // namespace
}  // namespace c128::indexer

C128_EXPORT(forward, c128::indexer::run);

// Cuts a batch into tiles, and zeroes the results' rows that no sequence covers.
//
// The number of a sequence's first tile follows from its own row of the table, so no prefix sum is
// needed. That costs up to one empty tile for each sequence, unless 64 divides the head count.
#pragma once

#include <climits>

#include "attention/shared/hopper/params.cuh"

namespace c128::attention::plan {

constexpr int kThreads = 256;

struct Batch {
  // The record's `tiles` is room for the plan, and its last row for the kernels' `Progress`.
  Batch(const Tensor& q, const Record& r)
      : table(as_table(r.tensor("table"))),
        tokens(q.size(0)),
        tiles(reinterpret_cast<Tile*>(r.data<int32_t>("tiles"))),
        tile_count(r.tensor("tiles").size(0) - 1),
        params(Params::from(r, q.size(1), pass(0, tile_count))) {
    C128_CHECK(r.tensor("tiles").size(1) * sizeof(int32_t) == sizeof(Tile), ValueError,
               "a row of `tiles` must hold one Tile");
  }

  Tiles pass(int begin, int end) const {
    return {tiles, begin, end, reinterpret_cast<Progress*>(tiles + tile_count)};
  }

  // Index -1 stands for the padding before the first sequence.
  __device__ int next_query_row(int index) const {
    return index + 1 < table.size ? table.rows[index + 1].query_row : tokens;
  }

  __device__ int first_tile(int index) const {
    const int heads = params.geometry.heads.value, spare = heads % kTileRows ? index + 1 : 0;
    return table[index].query_row * heads / kTileRows + spare;
  }

  __device__ int sequence_of_tile(int tile) const {
    int low = -1, high = table.size - 1;
    while (low < high) {
      const int middle = high - (high - low) / 2;
      first_tile(middle) <= tile ? low = middle : high = middle - 1;
    }
    return low;
  }

  __device__ void check(int index) const {
    const Sequence s = table[index];
    C128_DEVICE_ASSERT(min(s.query_row, min(s.length, s.position)) >= 0 &&
                           s.query_row + int64_t(s.length) <= next_query_row(index),
                       "the batch does not fit q");
  }

  // Tile `number` of a sequence, without its keys.
  __device__ Tile cut(const Sequence& s, int number) const {
    const int heads = params.geometry.heads.value, first_row = number * kTileRows;
    return {.row = s.query_row * heads + first_row,
            .rows = max(0, min(kTileRows, s.length * heads - first_row)),
            .tiles_before = number,
            .tiles_left = ceil_div(s.length * heads, kTileRows) - number};
  }

  // Makes the tile's lists its range of entries, up to the last visible one. A whole warp calls it.
  __device__ void use_lists(Tile& tile) const {
    const Geometry& geometry = params.geometry;
    const int token = tile.token(0, geometry), owners = tile.token(kTileRows, geometry) + 1 - token;
    const bool fits = tile.rows > 0 && tile.row >= 0 && token + owners <= tokens;
    tile.keys.entry_count = fits ? owners * geometry.list_size.value : 0;
    constexpr int kAtOnce = 128;  // most lists are full, so the search starts at the end
    int end = 0;
    for (int first = tile.keys.entry_count - kAtOnce; first > -kAtOnce && !end; first -= kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; i += 32) {
        const int place = max(0, first + i + int(threadIdx.x % 32));
        if (tile.listed_row(place, tile.listed(place, geometry), geometry) >= 0) end = place + 1;
      }
      end = __reduce_max_sync(kWholeWarp, end);
    }
    tile.keys.entry_count = end;
    tile.shared_entries = {0, owners == 1 ? INT_MAX : 0};
  }

  Table table;
  int tokens;
  Tile* tiles;
  int tile_count;
  Params params;
};

// The results whose padding is zeroed.
struct Cleared {
  Cleared(const Tensor& rows, float* numbers)
      : rows(reinterpret_cast<uint4*>(data<Element>(rows))),
        pieces(rows.size(2) / 8),
        numbers(numbers) {}

  uint4* rows;  // [N·H, pieces]
  int pieces;
  float* numbers;  // [N·H], or null
};

// Each warp plans one tile. `Planner` knows the keys: check(batch, index) asserts that a sequence's
// lie within their tensors, and assign(batch, index, tile) gives a tile its own.
template <class Planner>
__global__ void __launch_bounds__(kThreads)
    kernel(const Batch batch, const Planner planner, const Cleared cleared) {
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  for (int64_t index = thread; index < batch.table.size; index += int64_t(gridDim.x) * kThreads) {
    batch.check(index);
    planner.check(batch, index);
  }
  if (thread == 0) *batch.params.tiles.progress = {};
  if (thread / 32 >= batch.tile_count) return;
  const int number = thread / 32, lane = thread % 32, index = batch.sequence_of_tile(number);
  Tile tile = batch.cut(batch.table[index], number - batch.first_tile(index));
  tile.number = number;
  planner.assign(batch, index, tile);
  if (lane == 0) batch.tiles[number] = tile;

  const int end_token = min(batch.next_query_row(index), batch.tokens);
  const int end = min(tile.row + kTileRows, max(0, end_token) * batch.params.geometry.heads.value);
  for (int row = max(0, tile.row + tile.rows); row < end; ++row) {
    uint4* pieces = cleared.rows + int64_t(row) * cleared.pieces;
    for (int piece = lane; piece < cleared.pieces; piece += 32) pieces[piece] = {};
    if (cleared.numbers && lane == 0) cleared.numbers[row] = 0;
  }
}

template <class Planner>
void run(const Stream& stream, const Batch& batch, const Planner& planner, const Cleared& cleared) {
  stream.launch(kernel<Planner>, {ceil_div(batch.tile_count, kThreads / 32), kThreads}, batch,
                planner, cleared);
}

}  // namespace c128::attention::plan

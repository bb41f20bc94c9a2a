// Cuts a batch into tiles, and zeroes the results' rows that no sequence covers.
//
// The number of a sequence's first tile follows from its own row of the table, so no prefix sum is
// needed. That costs up to one empty tile for each sequence, unless 64 divides the head count.
#pragma once

#include <climits>

#include "attention/shared/hopper/tile.cuh"

namespace c128::attention::plan {

constexpr int kThreads = 256;

struct Arguments {
  Table table;
  Geometry geometry;
  int tokens, key_rows;
  int entry_rows;  // -1 without entries
  Tile* tiles;
  int tile_count;
  Element* rows_to_clear;   // [N·H, D]
  float* numbers_to_clear;  // [N·H], or null

  // Index -1 stands for the padding before the first sequence.
  __device__ Sequence sequence(int index) const {
    return index < 0 ? Sequence{} : table.rows[index];
  }

  __device__ int next_query_row(int index) const {
    return index + 1 < table.size ? table.rows[index + 1].query_row : tokens;
  }

  __device__ int first_tile(int index) const {
    const int heads = geometry.heads.value, spare = heads % kTileRows ? index + 1 : 0;
    return sequence(index).query_row * heads / kTileRows + spare;
  }

  __device__ int sequence_of_tile(int tile) const {
    int low = -1, high = table.size - 1;
    while (low < high) {
      const int middle = high - (high - low) / 2;
      first_tile(middle) <= tile ? low = middle : high = middle - 1;
    }
    return low;
  }

  __device__ int earlier_keys(const Sequence& s) const {
    return min(s.position, geometry.window - 1);
  }
};

__device__ inline void check(const Arguments& a, int index) {
  const Sequence s = a.sequence(index);
  const int64_t length = s.length;
  C128_DEVICE_ASSERT(min(s.query_row, min(s.length, s.position)) >= 0 &&
                         s.query_row + length <= a.next_query_row(index),
                     "the batch does not fit q");
  C128_DEVICE_ASSERT(s.key_row >= a.earlier_keys(s) && s.key_row + length <= a.key_rows,
                     "the batch does not fit kv");
  const int64_t entries = (s.position + length) / a.geometry.ratio.value;
  C128_DEVICE_ASSERT(
      a.entry_rows < 0 || (s.entry_row >= 0 && s.entry_row + entries <= a.entry_rows),
      "entries has too few rows for this batch at this ratio");
}

// Tile `number` of a sequence.
__device__ inline Tile cut(const Arguments& a, const Sequence& s, int number) {
  const Geometry& geometry = a.geometry;
  const int first_row = number * kTileRows, sequence_rows = s.length * geometry.heads.value;
  const int rows = max(0, min(kTileRows, sequence_rows - first_row));
  const int first = first_row / geometry.heads,
            last = (first_row + max(rows, 1) - 1) / geometry.heads;
  // A range is a whole block long unless its sequence is shorter. The gradient of the keys relies
  // on that: it can then clip each of its loads on one side only.
  const int first_key = max(-a.earlier_keys(s), first + 1 - max(geometry.window, kTileRows));
  const auto entries_of = [&](int token) {
    return a.entry_rows < 0 ? 0 : (s.position + token + 1) / geometry.ratio;
  };
  return {.keys = {s.key_row + first_key, last + 1 - first_key, s.entry_row, entries_of(last)},
          .shared_window = {last + 1 - geometry.window - first_key, first + 1 - first_key},
          .shared_entries = {0, entries_of(first)},
          .row = s.query_row * geometry.heads.value + first_row,
          .rows = rows,
          .key_shift = -s.query_row - first_key,
          .position_shift = s.position - s.query_row,
          .tiles_before = number,
          .tiles_left = ceil_div(sequence_rows, kTileRows) - number};
}

// Makes the tile's lists its range of entries, up to the last visible one. A whole warp calls it.
__device__ inline void use_lists(const Arguments& a, Tile& tile) {
  const Geometry& geometry = a.geometry;
  const int first = tile.token(0, geometry), tokens = tile.token(kTileRows, geometry) + 1 - first;
  const bool fits =
      a.entry_rows >= 0 && tile.rows > 0 && tile.row >= 0 && first + tokens <= a.tokens;
  tile.keys.entry_count = fits ? tokens * geometry.list_size.value : 0;
  int end = 0;
#pragma unroll 4
  for (int place = threadIdx.x % 32; place < tile.keys.entry_count; place += 32) {
    if (tile.listed_row(place, tile.listed(place, geometry), geometry) >= 0) end = place + 1;
  }
  tile.keys.entry_count = __reduce_max_sync(kWholeWarp, end);
  tile.shared_entries = {0, tokens == 1 ? INT_MAX : 0};
}

// Each warp plans one tile.
__global__ void __launch_bounds__(kThreads) kernel(const Arguments a) {
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  for (int64_t index = thread; index < a.table.size; index += int64_t(gridDim.x) * kThreads) {
    check(a, index);
  }
  if (thread / 32 >= a.tile_count) return;
  const int number = thread / 32, lane = thread % 32, index = a.sequence_of_tile(number);
  Tile tile = cut(a, a.sequence(index), number - a.first_tile(index));
  tile.number = number;
  if constexpr (kListed) use_lists(a, tile);
  if (lane == 0) a.tiles[number] = tile;

  const int end_token = min(a.next_query_row(index), a.tokens);
  const int end = min(tile.row + kTileRows, max(0, end_token) * a.geometry.heads.value);
  for (int row = max(0, tile.row + tile.rows); row < end; ++row) {
    auto* pieces = reinterpret_cast<uint4*>(a.rows_to_clear + int64_t(row) * kChannels);
    for (int piece = lane; piece < kChannels / 8; piece += 32) pieces[piece] = {};
    if (a.numbers_to_clear && lane == 0) a.numbers_to_clear[row] = 0;
  }
}

}  // namespace c128::attention::plan

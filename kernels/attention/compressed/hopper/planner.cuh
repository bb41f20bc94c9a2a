// Gives each tile its window and its entries. `plan.cuh` calls this.
#pragma once

#include "attention/shared/hopper/plan.cuh"

namespace c128::attention {

struct Planner {
  int key_rows;
  int entry_rows;  // -1 without entries

  __device__ void check(const plan::Batch& batch, int index) const {
    const Geometry& geometry = batch.params.geometry;
    const Sequence s = batch.table[index];
    const int64_t length = s.length, entries = (s.position + length) / geometry.ratio.value;
    C128_DEVICE_ASSERT(s.key_row >= earlier_keys(s, geometry) && s.key_row + length <= key_rows,
                       "the batch does not fit kv");
    C128_DEVICE_ASSERT(entry_rows < 0 || (s.entry_row >= 0 && s.entry_row + entries <= entry_rows),
                       "entries has too few rows for this batch at this ratio");
  }

  __device__ void assign(const plan::Batch& batch, int index, Tile& tile) const {
    const Geometry& geometry = batch.params.geometry;
    const Sequence s = batch.table[index];
    const int first_row = tile.tiles_before * kTileRows, first = first_row / geometry.heads,
              last = (first_row + max(tile.rows, 1) - 1) / geometry.heads;
    // A range is a whole block long unless its sequence is shorter. The gradient of the keys relies
    // on that: it can then clip each of its loads on one side only.
    const int first_key =
        max(-earlier_keys(s, geometry), first + 1 - max(geometry.window, kTileRows));
    const auto entries_of = [&](int token) {
      return entry_rows < 0 ? 0 : (s.position + token + 1) / geometry.ratio;
    };
    tile.keys = {s.key_row + first_key, last + 1 - first_key, s.entry_row, entries_of(last)};
    tile.shared_window = {last + 1 - geometry.window - first_key, first + 1 - first_key};
    tile.shared_entries = {0, entries_of(first)};
    tile.key_shift = -s.query_row - first_key;
    tile.position_shift = s.position - s.query_row;
    if (kListed && entry_rows >= 0) batch.use_lists(tile);
  }

  __device__ static int earlier_keys(const Sequence& s, const Geometry& geometry) {
    return min(s.position, geometry.window - 1);
  }
};

}  // namespace c128::attention

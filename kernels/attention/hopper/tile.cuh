// The unit of work, and which keys each of its rows sees.
//
// All heads share the keys, so q is a matrix with a row per (token, head). A tile is 64 of those
// rows, counted from the start of their sequence: any head count fills the tensor cores, and a
// sequence's bits do not depend on where it lies in the batch.
#pragma once

#include "common.cuh"

namespace c128::attention {

using Element = C128_ELEMENT;
constexpr int kChannels = C128_CHANNELS;
constexpr int kTileRows = 64;

// Division of 0 <= n < 2^31 by a number that the host knows.
struct Divisor {
  explicit Divisor(int value) : value(value) {
    while ((1ll << shift) < value) ++shift;
    magic = uint32_t((((1ull << shift) - value) << 32) / value + 1);
  }

  friend __device__ int operator/(int n, const Divisor& by) {
    return (__umulhi(n, by.magic) + n) >> by.shift;
  }

  int value;
  uint32_t magic, shift = 0;
};

struct Geometry {
  Divisor heads, ratio;
  int window;
};

// Consecutive keys of the window or of the entries. `first` counts from the start of that range.
struct KeyBlock {
  bool of_entries;
  int first;
  int count;
};

// A range of kv's rows and a range of entries' rows, walked as blocks of kKeys, the window first.
struct alignas(16) Keys {
  int window_row, window_count;
  int entry_row, entry_count;

  template <int kKeys>
  __device__ int blocks() const {
    return ceil_div(unsigned(window_count), kKeys) + ceil_div(unsigned(entry_count), kKeys);
  }

  template <int kKeys>
  __device__ KeyBlock block(int index) const {
    const int past_window = index - int(ceil_div(unsigned(window_count), kKeys));
    const bool of_entries = past_window >= 0;
    const int first = (of_entries ? past_window : index) * kKeys;
    return {of_entries, first, min(kKeys, count(of_entries) - first)};
  }

  __device__ int count(bool of_entries) const { return of_entries ? entry_count : window_count; }

  __device__ int first_row(bool of_entries) const { return of_entries ? entry_row : window_row; }
  __device__ int row(const KeyBlock& block) const {
    return first_row(block.of_entries) + block.first;
  }
};

// The columns of a key block that a row sees.
struct Columns {
  int begin, end;

  __device__ Columns from(int origin) const { return {begin - origin, end - origin}; }
  __device__ bool has(int column) const { return begin <= column && column < end; }
};

struct alignas(16) Tile {
  Keys keys;                              // all that any of its rows sees
  Columns shared_window, shared_entries;  // the keys of each range that all its rows see
  int row;                                // its first row of q
  int rows;                               // 0 for a tile that holds only padding
  int key_shift;       // token t's own key is number t + key_shift of the window range
  int position_shift;  // token t is at position t + position_shift of its sequence
  int tiles_before;    // in its sequence
  int tiles_left;      // in its sequence, itself included
  int number;          // in the batch

  // Rows past the end count as the last token, so that they index nothing outside a tensor.
  __device__ int token(int tile_row, const Geometry& geometry) const {
    return (row + min(tile_row, rows - 1)) / geometry.heads;
  }

  template <int kKeys>
  __device__ bool all_see(const KeyBlock& block) const {
    const Columns shared = block.of_entries ? shared_entries : shared_window;
    return shared.begin <= block.first && block.first + kKeys <= shared.end;
  }

  __device__ Columns visible(int tile_row, const KeyBlock& block, const Geometry& geometry) const {
    const int t = token(tile_row, geometry);
    if (block.of_entries) return {0, (t + position_shift + 1) / geometry.ratio - block.first};
    const int end = t + key_shift + 1 - block.first;
    return {end - geometry.window, end};
  }
};

struct Tiles {
  const Tile* all;
  int begin, end;
};

}  // namespace c128::attention

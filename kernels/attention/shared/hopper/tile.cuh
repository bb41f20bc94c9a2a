// The unit of work, and which keys each of its rows sees.
//
// All heads share the keys, so q is a matrix with a row per (token, head). A tile is 64 of those
// rows, counted from the start of their sequence: any head count fills the tensor cores, and a
// sequence's bits do not depend on where it lies in the batch.
//
// With lists, a tile's range of entries is its tokens' lists, one after another, and each row sees
// only its own token's list.
#pragma once

#include "common/sm90/fragment.cuh"

namespace c128::attention {

using namespace sm90;

constexpr bool kListed = C128_LISTED;  // whether a token sees only the entries in its list

// Sparse attention is not windowed. It has only the lists, with no causal rule, norm or RoPE.
constexpr bool kWindowed = C128_WINDOWED;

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
  const int32_t* lists;  // [N, list_size]
  Divisor list_size;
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
  __device__ int window_blocks() const {
    return kWindowed ? ceil_div(unsigned(window_count), kKeys) : 0;
  }

  template <int kKeys>
  __device__ int blocks() const {
    return window_blocks<kKeys>() + ceil_div(unsigned(entry_count), kKeys);
  }

  template <int kKeys>
  __device__ KeyBlock block(int index) const {
    const int past_window = index - window_blocks<kKeys>();
    const bool of_entries = !kWindowed || past_window >= 0;
    const int first = (of_entries ? past_window : index) * kKeys;
    return {of_entries, first, min(kKeys, count(of_entries) - first)};
  }

  // Blocks `from` to `to` − 1.
  template <int kKeys>
  __device__ Keys slice(int from, int to) const {
    const auto in_window = [&](int block) { return min(block * kKeys, window_count); };
    const auto in_entries = [&](int block) {
      return min(max(0, block - window_blocks<kKeys>()) * kKeys, entry_count);
    };
    return {window_row + in_window(from), in_window(to) - in_window(from),
            entry_row + in_entries(from), in_entries(to) - in_entries(from)};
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

  // A bit for each of the first 64 columns.
  __device__ uint64_t bits() const {
    const auto before = [](int column) {
      return column < 64 ? (1ull << max(column, 0)) - 1 : ~0ull;
    };
    return before(end) & ~before(begin);
  }
};

struct alignas(16) Tile {
  Keys keys;                              // the keys that any of its rows sees
  Columns shared_window, shared_entries;  // the keys of each range that all its rows see
  int row;                                // its first row of q
  int rows;                               // 0 for a tile that holds only padding
  int key_shift;       // token t's own key is number t + key_shift of the window range
  int position_shift;  // token t is at position t + position_shift of its sequence
  int tiles_before;    // in its sequence
  int tiles_left;      // in its sequence, itself included
  int number;          // in the batch
  int sequence_keys;   // how many a list may choose from, unless kWindowed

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
    if (is_gathered(block)) {
      const int begin = (t - token(0, geometry)) * geometry.list_size.value - block.first;
      return {begin, begin + geometry.list_size.value};
    }
    if (block.of_entries) return {0, entries_of(t, geometry) - block.first};
    const int end = t + key_shift + 1 - block.first;
    return {end - geometry.window, end};
  }

  __device__ int entries_of(int token, const Geometry& geometry) const {
    return kWindowed ? (token + position_shift + 1) / geometry.ratio : sequence_keys;
  }

  // The entry that is listed at a place of the tile's range.
  __device__ int listed(int place, const Geometry& geometry) const {
    const int64_t first = int64_t(token(0, geometry)) * geometry.list_size.value;
    return place < keys.entry_count ? geometry.lists[first + place] : -1;
  }

  // The row of that entry, or -1 if its token cannot see it.
  __device__ int listed_row(int place, int entry, const Geometry& geometry) const {
    const int owner = token(0, geometry) + place / geometry.list_size;
    return unsigned(entry) < entries_of(owner, geometry) ? keys.entry_row + entry : -1;
  }

  __device__ static bool is_gathered(const KeyBlock& block) {
    return !kWindowed || (kListed && block.of_entries);
  }
  __device__ static bool takes_sink() { return true; }
};

// What the blocks of a persistent kernel count together, over one launch.
struct Progress {
  uint32_t taken;  // by `TileScheduler`, which leaves it at 0
  int started;     // by `pace::start`
};

struct Tiles {
  __host__ __device__ int count() const { return end - begin; }

  const Tile* all;
  int begin, end;
  Progress* progress;
};

}  // namespace c128::attention

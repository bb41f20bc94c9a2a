// Cuts a decode step into work items, and assigns them to the blocks.
//
// A tile is up to 64 heads of one token. A step may have fewer tiles than the card has SMs, so a
// tile with more than an SM's share of the keys is split into parts (split-KV). Each block's
// scheduler computes the split for itself, which saves a kernel launch.
#pragma once

#include <climits>

#include "attention/shared/hopper/roles.cuh"

namespace c128::attention::decode {

// `keys` counts window keys by their position, and entries by their number or place in the list.
// Either range may begin with keys that are absent, to line its blocks up with the training tile's.
struct WorkItem : Tile {
  int ring_row, first_entry_row;  // its sequence's
  int first_seen;                 // the position of the first key in its window
  int part;                       // where its results go if its tile is split, or -1

  __device__ static bool is_gathered(const KeyBlock&) { return true; }
  __device__ bool takes_sink() const { return tiles_before == 0; }
};

// A tile's parts: none for padding, and one if it is whole.
struct alignas(8) Split {
  int first_part, parts;
};

struct Step {
  static constexpr unsigned kMostParts = 32;  // more would take longer to merge than they save
  static constexpr unsigned kMostWhole = 3;   // blocks of keys; a split of these saves nothing

  Table table;
  Divisor token_tiles;
  int tiles;
  bool has_entries;
  Split* splits;  // [tiles]

  // The blocks of keys set the order of a token's sums. A deterministic step splits nothing, and
  // walks the blocks of the training forward's tile that holds the token: see its `plan::cut`.
  bool may_split;
  int tile_tokens;   // of that tile, a power of two; otherwise 1
  int least_window;  // that the first token of that tile reads; otherwise 0

  // One warp calls this. The split tiles have at most gridDim.x parts in all.
  template <class Scheduled>
  __device__ void schedule(TileScheduler<WorkItem>& scheduler, const Geometry& geometry,
                           Scheduled scheduled) const {
    const unsigned share = may_split ? max(1u, ceil_div(all_blocks(geometry), gridDim.x)) : INT_MAX;
    uint32_t step = 0;
    int next = blockIdx.x, parts_before = 0;  // `next` counts items from this turn's first
#pragma unroll 1
    for (int turn = 0; turn < tiles; turn += 32) {
      const int tile = turn + lane(), token = tile / token_tiles;
      const int index = tile < tiles ? sequence_of(token) : -1;
      const unsigned blocks = index < 0 ? 0 : blocks_at(position_of(token, index), geometry);
      const unsigned parts =
          blocks <= kMostWhole ? blocks > 0 : max(1u, min(blocks / share, kMostParts));
      const unsigned counts = parts | (parts > 1 ? parts << 16 : 0);  // of items, and of parts
      const unsigned before = sum_before(counts), all = __reduce_add_sync(kWholeWarp, counts);
      const int first_part = parts_before + (before >> 16), items = all & 0xffff;
      if (blockIdx.x == 0 && tile < tiles) splits[tile] = {first_part, int(parts)};
      parts_before += all >> 16;

      for (; next < items; next += gridDim.x, ++step) {
        scheduler.push(step, [&](WorkItem& item) {
          const unsigned number = next - (before & 0xffff);
          if (number >= parts) return;
          const auto start = [&](unsigned n) {
            return n * (blocks / parts) + min(n, blocks % parts);
          };
          describe(item, tile, index, geometry);
          item.keys = item.keys.slice<kTileRows>(start(number), start(number + 1));
          item.tiles_before = number;
          item.part = parts > 1 ? first_part + int(number) : -1;
        });
        scheduled(scheduler.peek(step));
      }
      next -= items;
    }
    scheduler.close(step);
  }

 private:
  // A token's sequence, or -1 for padding. Most often each sequence has one token, and no search is
  // needed.
  __device__ int sequence_of(int token) const {
    const auto holds = [&](int index) {
      return unsigned(token - table.rows[index].query_row) < table.rows[index].length;
    };
    if (token < table.size && holds(token)) return token;
    const int index = table.last_index([=](const Sequence& s) { return s.query_row <= token; });
    return index >= 0 && holds(index) ? index : -1;
  }

  __device__ int position_of(int token, int index) const {
    return table.rows[index].position + token - table.rows[index].query_row;
  }

  __device__ Keys keys_at(int position, const Geometry& geometry) const {
    const int earlier = position & (tile_tokens - 1);  // tokens of the tile
    const int first = max(0, position - earlier + 1 - max(geometry.window, least_window));
    const int entries = has_entries ? (position + 1) / geometry.ratio : 0;
    if (!geometry.lists || entries == 0) return {first, position + 1 - first, 0, entries};
    const int absent = unsigned(earlier) * geometry.list_size.value % kTileRows;
    return {first, position + 1 - first, -absent, absent + geometry.list_size.value};
  }

  __device__ int blocks_at(int position, const Geometry& geometry) const {
    return keys_at(position, geometry).blocks<kTileRows>();
  }

  // The key blocks of the whole step. It may count a few too many, since it takes each token to be
  // its sequence's last.
  __device__ unsigned all_blocks(const Geometry& geometry) const {
    unsigned sum = 0;
#pragma unroll 1
    for (int index = lane(); index < table.size; index += 32) {
      const int length = table.rows[index].length;
      sum += length * blocks_at(table.rows[index].position + length - 1, geometry);
    }
    return __reduce_add_sync(kWholeWarp, sum) * token_tiles.value;
  }

  __device__ void describe(WorkItem& item, int tile, int index, const Geometry& geometry) const {
    const int token = tile / token_tiles, head = (tile - token * token_tiles.value) * kTileRows;
    const int position = position_of(token, index);
    item.keys = keys_at(position, geometry);
    item.shared_window = item.shared_entries = {0, INT_MAX};
    item.row = token * geometry.heads.value + head;
    item.rows = min(kTileRows, geometry.heads.value - head);
    item.position_shift = position - token;
    item.first_seen = position + 1 - geometry.window;
    item.ring_row = table.rows[index].key_row;
    item.first_entry_row = table.rows[index].entry_row;
  }

  // The sum of `own` over the lanes before this one.
  __device__ static unsigned sum_before(unsigned own) {
    unsigned sum = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const unsigned earlier = __shfl_up_sync(kWholeWarp, sum, distance);
      if (threadIdx.x % 32 >= distance) sum += earlier;
    }
    return sum - own;
  }
};

}  // namespace c128::attention::decode

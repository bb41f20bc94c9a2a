// What the backward's kernels pass to each other, for one pass over a bounded range of tiles.
#pragma once

#include "attention/shared/hopper/tile.cuh"

namespace c128::attention {

// A key is also its value, so its gradient is the sum of two products with one shape:
//   grad_logitsᵀ · q  +  weightsᵀ · grad_out.
enum Term { kOfKey, kOfValue, kTerms };

struct Scratch {
  // [tile][term][key][64 rows]: each term's left factor. A tile's window keys come first, and its
  // entries start at `window_lines`. With a line per key, a load can start at any key.
  Element* factors;
  int window_lines, lines;
  // [tile][term][chunk]: each right factor's last `changed_chunks`, as they lay in shared memory
  // once the first kernel had rotated or scaled them.
  Element* changed;
  int changed_chunks[kTerms];

  // `tile` counts from the start of the pass.
  __device__ int factor_line(int tile, int term, bool of_entries) const {
    return (tile * kTerms + term) * lines + (of_entries ? window_lines : 0);
  }

  __device__ int first_changed(int term) const { return kChunks - changed_chunks[term]; }

  __device__ Element* changed_chunk(int tile, int term, int chunk) const {
    const int place = (term == kOfKey ? 0 : changed_chunks[kOfKey]) + chunk - first_changed(term);
    const int of_tile = changed_chunks[kOfKey] + changed_chunks[kOfValue];
    return changed + (int64_t(tile) * of_tile + place) * kTileRows * kChunk;
  }

  // Loads one chunk of a term's right factor, which is in `map` unless it was changed.
  __device__ void load_right(uint32_t target, Barrier& done, const RowMap<64, 1>& map,
                             const Tile& tile, int kept, int term, int chunk) const {
    if (chunk >= first_changed(term)) {
      load_bytes(target, done, changed_chunk(kept, term, chunk), map.kBytes);
    } else {
      map.load(target, done, tile.row, 0, tile.rows, chunk);
    }
  }
};

}  // namespace c128::attention

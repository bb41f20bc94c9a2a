// What the backward's kernels pass to each other, for one pass over a bounded range of tiles.
#pragma once

#include "attention/shared/hopper/tile.cuh"
#include "common/sm90/tma.cuh"

namespace c128::attention {

// A key is also its value, so its gradient is the sum of two products with one shape:
//   grad_logitsᵀ · q  +  weightsᵀ · grad_out.
enum Term { kOfKey, kOfValue, kTerms };

struct Scratch {
  // [tile][term][key][64 rows]: each term's left factor. A tile's window keys come first, and its
  // entries start at `window_lines`. With a line per key, a load can start at any key.
  Element* factors;
  int window_lines, lines;
  // [tile][term]: the last chunk of each right factor, rotated, as it lay in shared memory.
  Element* rotated;

  // `tile` counts from the start of the pass.
  __device__ int factor_line(int tile, int term, bool of_entries) const {
    return (tile * kTerms + term) * lines + (of_entries ? window_lines : 0);
  }

  __device__ Element* rotated_chunk(int tile, int term) const {
    return rotated + int64_t(tile * kTerms + term) * kTileRows * sm90::kChunk;
  }

  // One chunk of a term's right factor, which is in `map` unless it was rotated.
  __device__ void load_right(uint32_t target, sm90::Barrier& done, const sm90::RowMap<64, 1>& map,
                             const Tile& tile, int kept, int term, int chunk) const {
    if (chunk == kChannels / sm90::kChunk - 1) {
      sm90::load_bytes(target, done, rotated_chunk(kept, term), map.kBytes);
    } else {
      map.load(target, done, tile.row, 0, tile.rows, chunk);
    }
  }
};

}  // namespace c128::attention

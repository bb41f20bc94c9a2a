// Masks the keys that a row does not see.
#pragma once

#include "attention/shared/hopper/tile.cuh"

namespace c128::attention {

// Sets to `value` the elements whose row does not see their key.
template <int kKeys>
__device__ void mask_unseen(float* logits, float value, const Tile& tile, const KeyBlock& block,
                            const Geometry& geometry) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const Columns seen = tile.visible(tile_row(h), block, geometry).from(first_column());
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (row_half(i) == h && !seen.has(column(i))) logits[i] = value;
    }
  }
}

// A bit for each key of a gathered block. A key that is absent is zeros, and must get no weight.
struct KeyMask {
  template <int kKeys>
  __device__ bool is_full() const {
    constexpr uint32_t kSpare = uint32_t(~0ull << (kKeys - 32));  // of the second word
    return (words[0] & (words[1] | kSpare)) == ~0u;
  }

  template <int kKeys>
  __device__ void mask_absent(float* logits, float value) const {
#pragma unroll
    for (int word = 0; word < ceil_div(kKeys, 32); ++word) {
      const uint32_t own = words[word] >> first_column();
#pragma unroll
      for (int i = 0; i < 16 && 16 * word + i < kKeys / 2; ++i) {
        if (!(own >> column(i) & 1)) logits[16 * word + i] = value;
      }
    }
  }

  __device__ uint64_t bits() const { return uint64_t(words[1]) << 32 | words[0]; }

  alignas(8) uint32_t words[2];
};

}  // namespace c128::attention

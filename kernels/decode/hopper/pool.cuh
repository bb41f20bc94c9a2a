// Fills a slot with keys from a pool of pages. `pages.py` describes the two formats.
#pragma once

#include "attention/hopper/gather.cuh"
#include "decode/hopper/fp8.cuh"

namespace c128::attention::decode {

constexpr bool kFp8 = C128_FP8;
constexpr int kPageRows = 64;
constexpr int kLoaders = 3;

struct Pool {
  static constexpr int kRowBytes = kFp8 ? kChannels + kChunk : kChannels * sizeof(Element);
  static constexpr int kScaleBytes = kFp8 ? kChunks : 0;
  static constexpr int kPageBytes =
      ceil_div(kPageRows * (kRowBytes + kScaleBytes), kRowBytes) * kRowBytes;

  __device__ const uint8_t* page(unsigned row) const {
    return bytes + uint64_t(row / kPageRows) * kPageBytes;
  }

  __device__ const uint8_t* data(unsigned row) const {
    return page(row) + row % kPageRows * kRowBytes;
  }

  __device__ const uint8_t* scales(unsigned row) const {
    return page(row) + kPageRows * kRowBytes + row % kPageRows * kScaleBytes;
  }

  __device__ void prefetch(int row) const {
    if (row < 0) return;
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += 128) prefetch_line(data(row) + byte);
    if (kFp8) prefetch_line(scales(row));
  }

  const uint8_t* bytes;
};

class PoolReader : public Gather<kTileRows, kLoaders> {
 public:
  using Gather::Gather;

  // `row` is this lane's, or -1. FP8 keys are left as `fp8.cuh` expects them.
  template <int kWidth>
  __device__ void read(const Pool& pool, int row, const Destination& to) const {
    if constexpr (!kFp8) {
      copy<kWidth>({reinterpret_cast<const Element*>(pool.bytes), kChannels}, row, to);
    } else {
      constexpr int kChunkBytes = kWidth * kLineBytes;
      for_pieces<kWidth>(row, to.lines, [&](uint32_t target, int own, int piece, bool exists) {
        const uint8_t* source = pool.data(own) + 16 * piece;
#pragma unroll
        for (int chunk = 0; chunk < kChunks; chunk += 2) {
          if (chunk + 1 < kScaled || piece < kScalePiece) {
            copy_piece(target + chunk * kChunkBytes, source + chunk * kChunk, exists);
          }
        }
        copy_piece(target + kScaled * kChunkBytes, source + kScaled * kChunk, exists);
      });
      if (key() < kWidth) {
        copy_scales(to.lines + (kScaled - 1) * kChunkBytes + swizzled(key(), kScalePiece), pool,
                    row);
      }
      finish(row, to);
    }
  }

 private:
  __device__ static void copy_scales(uint32_t target, const Pool& pool, int row) {
    const uint8_t* scales = pool.scales(max(row, 0));
    if constexpr (kChunks >= 4) {
      copy_piece<kChunks>(target, scales, row >= 0);
    } else {  // too few bytes for a copy
      store_shared(target, {row >= 0 ? *reinterpret_cast<const uint16_t*>(scales) : 0u});
    }
  }
};

}  // namespace c128::attention::decode

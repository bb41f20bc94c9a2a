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
  static constexpr int kPageBytes = ceil_div(kPageRows * (kRowBytes + kScaleBytes), kRowBytes) * kRowBytes;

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

  // `row` is this lane's, or -1. FP8 keys are left for `Quarter::widen`.
  template <int kWidth>
  __device__ void read(const Pool& pool, int row, const Destination& to) const {
    if constexpr (!kFp8) {
      copy<kWidth>({reinterpret_cast<const Element*>(pool.bytes), kChannels}, row, to);
    } else {
#pragma unroll 1
      for (int first = 0; key_of(first) < kWidth; first += 8) {
        const int holder = first + threadIdx.x % 32 / 4, own = __shfl_sync(kWholeWarp, row, holder);
        Quarter(to.lines, kWidth, key_of(holder)).fetch(pool.data(max(own, 0)), pool.scales(max(own, 0)), own >= 0);
      }
      finish(row, to);
    }
  }
};

}  // namespace c128::attention::decode

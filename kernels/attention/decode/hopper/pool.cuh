// Fills a slot with keys from a pool of pages. `pages.py` describes the two formats.
#pragma once

#include "attention/decode/hopper/fp8.cuh"
#include "attention/shared/hopper/gather.cuh"

namespace c128::attention::decode {

constexpr bool kFp8 = C128_FP8;
constexpr int kPageRows = 64;
constexpr int kProducers = 3;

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

// Loads whole pages by TMA, which sees an FP8 pool as a matrix in which a page's scales are one
// more row.
class PageMap {
 public:
  static constexpr bool kServes =
      !kFp8 || kScaleChunk % 2 == 1;  // or it would overwrite the scales

  PageMap(const Pool& pool, int64_t pages)
      : rows_(pool.bytes, pages * kRows, kFp8 ? kChannels / 2 : kChannels, Pool::kRowBytes / 2),
        rotary_(pool.bytes + kScaled * kChunk, pages * kRows, kChunk, Pool::kRowBytes / 2) {}

  __device__ void prefetch() const { rows_.prefetch(), rotary_.prefetch(); }

  __device__ void load(int page, const Destination& to) const {
    to.done.expect((kChunks / kStep + kFp8) * Map::kBytes);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += kStep) {
      rows_.load(to.lines + chunk * Map::kBytes, to.done, page * kRows, 0, kPageRows,
                 chunk / kStep);
    }
    if (kFp8) rotary_.load(to.lines + kScaled * Map::kBytes, to.done, page * kRows, 0, kPageRows);
  }

 private:
  using Map = RowMap<kPageRows, 1>;
  static constexpr int kRows = Pool::kPageBytes / Pool::kRowBytes;
  static constexpr int kStep = kFp8 ? 2 : 1;  // the chunks that a line's bytes fill

  Map rows_, rotary_;
};

class PoolReader : public Gather<kTileRows, kProducers> {
 public:
  using Gather::Gather;

  // `row` is this lane's, or -1. FP8 keys are left as `fp8.cuh` expects them.
  template <int kWidth>
  __device__ void read(const Pool& pool, int row, const Destination& to) const {
    if constexpr (!kFp8) {
      copy<kWidth>({reinterpret_cast<const Element*>(pool.bytes), Pool::kRowBytes}, row, to);
    } else {
      constexpr int kChunkBytes = kWidth * kLineBytes;
      const int piece = lane() % 8;
      for_pieces<kWidth>(row, to.lines, [&](uint32_t target, int own) {
        const uint8_t* source = pool.data(own) + 16 * piece;
#pragma unroll
        for (int chunk = 0; chunk < kChunks; chunk += 2) {
          if (chunk + 1 < kScaled || piece < 4) {
            copy_async(target + chunk * kChunkBytes, source + chunk * kChunk, own);
          }
        }
        copy_async(target + kScaled * kChunkBytes, source + kScaled * kChunk, own);
      });
      copy_scales<kWidth>(pool, row, to.lines);
      finish(row, to);
    }
  }

  // The same for a block that is a whole page.
  __device__ void read_page(const Pool& pool, const PageMap& map, int row,
                            const Destination& to) const {
    if (is_first()) map.load(__shfl_sync(kWholeWarp, row, 0) / kPageRows, to);
    if constexpr (kFp8) copy_scales<kPageRows>(pool, row, to.lines);
    finish(row, to);
  }

 private:
  template <int kWidth>
  __device__ void copy_scales(const Pool& pool, int row, uint32_t lines) const {
    if (key() >= kWidth) return;
    const uint32_t target =
        lines + kScaleChunk * kWidth * kLineBytes + swizzled(key(), kScalePiece);
    const uint8_t* scales = pool.scales(max(row, 0));
    if constexpr (kChunks >= 4) {
      copy_async<kChunks>(target, scales, row);
    } else {  // too few bytes for a copy
      store_shared(target, {row >= 0 ? *reinterpret_cast<const uint16_t*>(scales) : 0u});
    }
  }
};

}  // namespace c128::attention::decode

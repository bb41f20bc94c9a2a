// Fills a slot with keys from a pool of pages. `pages.py` describes the two formats.
#pragma once

#include <cuda_fp8.h>

#include "attention/hopper/gather.cuh"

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

  // The aligned 16 bytes that hold a row's scales.
  __device__ const uint8_t* scales(unsigned row) const {
    return page(row) + kPageRows * kRowBytes + row % kPageRows * kScaleBytes / 16 * 16;
  }

  __device__ void prefetch(int row) const {
    if (row < 0) return;
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += 128) prefetch_line(data(row) + byte);
    if (kFp8) prefetch_line(scales(row));
  }

  const uint8_t* bytes;
};

// ---- From FP8 ----

// Four e4m3 numbers times 2^(exponent − 127), as two pairs.
struct Widen {
  __device__ uint2 operator()(uint32_t four) const { return {pair(four), pair(four >> 16)}; }

  __device__ uint32_t pair(uint16_t two) const {
    const float2 x = __half22float2(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3));
    const float scale = __uint_as_float(exponent << 23);
    return pack(x.x * scale, x.y * scale);
  }

  uint32_t exponent;
};

// The same in half the instructions, for bf16 and keys under 57,344. Moved into the fields of a
// bf16, an e4m3's bits are 2^120 too small.
struct WidenByShifts {
  static constexpr uint32_t kLargestExponent = 254 - 120;

  __device__ explicit WidenByShifts(uint32_t exponent) : scales((exponent + 120) * 0x800080) {}

  __device__ uint2 operator()(uint32_t four) const { return {pair<0x9180>(four), pair<0xb3a2>(four)}; }

  // kBytes picks two bytes, and extends their signs.
  template <int kBytes>
  __device__ uint32_t pair(uint32_t four) const {
    uint32_t x;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(x) : "r"(four), "n"(kBytes));
    asm("mul.bf16x2 %0, %1, %2;" : "=r"(x) : "r"(x << 4 & 0x87f087f0), "r"(scales));
    return x;
  }

  uint32_t scales;
};

// A thread's quarter of one FP8 key: 16 channels of each chunk. Their bytes land in the first of
// the two pieces that they fill once widened, so no thread waits for another. The scales land in a
// second piece.
template <int kWidth>
class Quarter {
 public:
  __device__ Quarter(uint32_t lines, int key) : first_(lines + swizzled(key, lane() % 4 * 2)) {}

  __device__ void fetch(const Pool& pool, int row) const {
    const uint8_t* source = pool.data(max(row, 0)) + lane() % 4 * 16;
    copy_piece(piece(0, 1), pool.scales(max(row, 0)), row >= 0);
#pragma unroll
    for (int chunk = 0; chunk < kScaled; ++chunk) {
      copy_piece(piece(chunk, 0), source + chunk * kChunk, row >= 0);
    }
    source += kScaled * kChunk + lane() % 4 * 16;
    for (int i = 0; i < 2; ++i) copy_piece(piece(kScaled, i), source + 16 * i, row >= 0);
  }

  __device__ void widen(int row) const {
    const uint2 exponents = load_exponents(piece(0, 1) + row * Pool::kScaleBytes % 16u);
    constexpr uint32_t kLimits = WidenByShifts::kLargestExponent * 0x01010101;
    const bool is_small = !(__vcmpgtu4(exponents.x, kLimits) | __vcmpgtu4(exponents.y, kLimits));
    if (kIsBf16 && __all_sync(kWholeWarp, is_small)) {
      uint4 next = load_shared(piece(0, 0));
#pragma unroll
      for (int chunk = 0; chunk < kScaled; ++chunk) {
        const uint4 bytes = next;
        if (chunk + 1 < kScaled) next = load_shared(piece(chunk + 1, 0));
        store<WidenByShifts>(chunk, bytes, exponents);
      }
    } else {
#pragma unroll 1
      for (int chunk = 0; chunk < kScaled; ++chunk) {
        store<Widen>(chunk, load_shared(piece(chunk, 0)), exponents);
      }
    }
    if constexpr (!kIsBf16) convert_rotary();
  }

 private:
  static constexpr int kScaled = kChunks - 1;
  static constexpr bool kIsBf16 = std::is_same_v<Element, __nv_bfloat16>;

  __device__ uint32_t piece(int chunk, int which) const {
    return (first_ ^ 16 * which) + chunk * kWidth * kLineBytes;
  }

  template <class Method>
  __device__ void store(int chunk, uint4 bytes, uint2 exponents) const {
    const Method widen{__byte_perm(exponents.x, exponents.y, chunk) & 255};
    const auto eight = [&](uint32_t low, uint32_t high) {
      const uint2 first = widen(low), second = widen(high);
      return uint4{first.x, first.y, second.x, second.y};
    };
    store_shared(piece(chunk, 0), eight(bytes.x, bytes.y));
    store_shared(piece(chunk, 1), eight(bytes.z, bytes.w));
  }

  __device__ void convert_rotary() const {
    const auto pair = [](uint32_t x) {
      return pack(__uint_as_float(x << 16), __uint_as_float(x & 0xffff0000u));
    };
    for (int i = 0; i < 2; ++i) {
      const uint4 x = load_shared(piece(kScaled, i));
      store_shared(piece(kScaled, i), {pair(x.x), pair(x.y), pair(x.z), pair(x.w)});
    }
  }

  __device__ static uint2 load_exponents(uint32_t address) {
    const void* bytes = __cvta_shared_to_generic(address);
    if constexpr (kChunks == 8) return *static_cast<const uint2*>(bytes);
    if constexpr (kChunks == 4) return {*static_cast<const uint32_t*>(bytes), 0};
    return {*static_cast<const uint16_t*>(bytes), 0};
  }

  uint32_t first_;
};

class PoolReader : public Gather<kTileRows, kLoaders> {
 public:
  using Gather::Gather;

  // `row` is this lane's, or -1. meanwhile() runs once the copies are under way.
  template <int kWidth, class Meanwhile>
  __device__ void read(const Pool& pool, int row, const Destination& to, Meanwhile meanwhile) const {
    if constexpr (kFp8) {
      for_quarters<kWidth>(to.lines, row, [&](Quarter<kWidth> quarter, int own) {
        quarter.fetch(pool, own);
      });
      mark(row, to.present);
      meanwhile();
      for_quarters<kWidth>(to.lines, row, [&](Quarter<kWidth> quarter, int own) {
        asm volatile("cp.async.wait_group %0;" ::"n"(kGroups - 1) : "memory");
        quarter.widen(own);
      });
      fence_async();
      to.done.arrive();
    } else {
      copy<kWidth>({reinterpret_cast<const Element*>(pool.bytes), kChannels}, row, to);
      meanwhile();
    }
  }

 private:
  static constexpr int kGroups = ceil_div(kTileRows / 8, kLoaders);

  // Each turn closes a group of copies, so that a key's own are always kGroups back.
  template <int kWidth, class Visit>
  __device__ void for_quarters(uint32_t lines, int row, Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < 8 * kGroups; first += 8) {
      const int holder = first + lane() / 4;
      if (key_of(first) < kWidth) {
        visit(Quarter<kWidth>(lines, key_of(holder)), __shfl_sync(kWholeWarp, row, holder));
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    }
  }
};

}  // namespace c128::attention::decode

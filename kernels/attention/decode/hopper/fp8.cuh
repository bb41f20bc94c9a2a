// Dequantizes FP8 keys in place, in a slot of the ring.
//
// A key's line in each even chunk arrives with the bytes of that chunk and of the next. The rotary
// chunk arrives where it belongs, and the scales in a piece that is still free.
#pragma once

#include <cuda_fp8.h>

#include "attention/shared/hopper/tile.cuh"

namespace c128::attention::decode {

constexpr int kScaled = kChunks - 1;  // chunks
constexpr int kScaleChunk = kScaled > 1, kScalePiece = 4;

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

// The same in half the instructions, for bf16 and keys under 57,344. It shifts an e4m3's bits into
// the fields of a bf16, which gives a value 2^120 too small, and corrects that in the scale.
struct WidenByShifts {
  static constexpr uint32_t kLargestExponent = 254 - 120;

  __device__ explicit WidenByShifts(uint32_t exponent) : scales((exponent + 120) * 0x800080) {}

  __device__ uint2 operator()(uint32_t four) const {
    return {pair<0x9180>(four), pair<0xb3a2>(four)};
  }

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

// A thread's 16 channels in each chunk of one key.
class Quarter {
 public:
  __device__ Quarter(uint32_t lines, int width, unsigned key, unsigned quarter)
      : line_(lines + swizzled(key, 0)), quarter_(quarter), chunk_bytes_(width * kLineBytes) {}

  // By a whole warp, which must hold all four quarters of its keys.
  __device__ void widen() const {
    const uint4 scales = load_shared(piece(kScaleChunk, kScalePiece));
    const uint2 exponents{scales.x, kChunks > 4 ? scales.y : 0};
    constexpr uint32_t kLimits = WidenByShifts::kLargestExponent * 0x01010101;
    const bool is_small = !(__vcmpgtu4(exponents.x, kLimits) | __vcmpgtu4(exponents.y, kLimits));
    if (kIsBf16 && __all_sync(kWholeWarp, is_small)) {
      widen_by<WidenByShifts, kScaled>(exponents);
    } else {
      widen_by<Widen, 1>(exponents);
    }
    if constexpr (!kIsBf16) convert_rotary();
  }

 private:
  static constexpr bool kIsBf16 = std::is_same_v<Element, __nv_bfloat16>;

  __device__ uint32_t piece(int chunk, int number) const {
    return (line_ ^ 16 * number) + chunk * chunk_bytes_;
  }

  // The next chunk's bytes are loaded before this chunk's stores, which may overwrite them.
  template <class Method, int kUnrolled>
  __device__ void widen_by(uint2 exponents) const {
    const auto bytes_of = [&](int chunk) {
      return load_shared(piece(chunk & ~1, chunk % 2 * 4 + quarter_));
    };
    uint4 next = bytes_of(0);
#pragma unroll kUnrolled
    for (int chunk = 0; chunk < kScaled; ++chunk) {
      const uint4 bytes = next;
      if (chunk + 1 < kScaled) next = bytes_of(chunk + 1);
      __syncwarp();
      store<Method>(chunk, bytes, exponents);
    }
  }

  template <class Method>
  __device__ void store(int chunk, uint4 bytes, uint2 exponents) const {
    const Method widen{__byte_perm(exponents.x, exponents.y, chunk) & 255};
    const auto eight = [&](uint32_t low, uint32_t high) {
      const uint2 first = widen(low), second = widen(high);
      return uint4{first.x, first.y, second.x, second.y};
    };
    store_shared(piece(chunk, 2 * quarter_), eight(bytes.x, bytes.y));
    store_shared(piece(chunk, 2 * quarter_ + 1), eight(bytes.z, bytes.w));
  }

  __device__ void convert_rotary() const {
    const auto pair = [](uint32_t x) {
      return pack(__uint_as_float(x << 16), __uint_as_float(x & 0xffff0000u));
    };
    for (int i = 0; i < 2; ++i) {
      const uint4 x = load_shared(piece(kScaled, 2 * quarter_ + i));
      store_shared(piece(kScaled, 2 * quarter_ + i), {pair(x.x), pair(x.y), pair(x.z), pair(x.w)});
    }
  }

  uint32_t line_, quarter_, chunk_bytes_;
};

// Called by the PV warpgroups. Each warp takes 8 keys.
struct DequantizeBlock {
  __device__ static void apply(uint32_t lines, int width) {
    const int first_key = 8 * warp_in_block();
    const unsigned thread = lane();
    if (first_key < width) Quarter(lines, width, first_key + thread % 8, thread / 8).widen();
  }
};

}  // namespace c128::attention::decode

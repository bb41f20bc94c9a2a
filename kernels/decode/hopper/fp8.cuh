// Widens FP8 keys where they lie in a slot.
#pragma once

#include <cuda_fp8.h>

#include "attention/hopper/gather.cuh"

namespace c128::attention::decode {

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
class Quarter {
 public:
  __device__ Quarter(uint32_t lines, int width, unsigned key) : first_(lines + swizzled(key, threadIdx.x % 4 * 2)), chunk_bytes_(width * kLineBytes) {}

  __device__ void fetch(const uint8_t* data, const uint8_t* scales, bool exists) const {
    const int offset = threadIdx.x % 4 * 16;
    if constexpr (kChunks >= 4) {
      copy_piece<kChunks>(piece(0, 1), scales, exists);
    } else {  // too few bytes for a copy
      store_shared(piece(0, 1), {exists ? *reinterpret_cast<const uint16_t*>(scales) : 0u});
    }
#pragma unroll
    for (int chunk = 0; chunk < kScaled; ++chunk) {
      copy_piece(piece(chunk, 0), data + chunk * kChunk + offset, exists);
    }
    for (int i = 0; i < 2; ++i) {
      copy_piece(piece(kScaled, i), data + kScaled * kChunk + 2 * offset + 16 * i, exists);
    }
  }

  __device__ void widen() const {
    const uint4 scales = load_shared(piece(0, 1));
    const uint2 exponents{scales.x, kChunks > 4 ? scales.y : 0};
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
    return (first_ ^ 16 * which) + chunk * chunk_bytes_;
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

  uint32_t first_, chunk_bytes_;
};

// By the mixers: a warp for each 8 keys.
struct WidenBlock {
  __device__ static void apply(uint32_t lines, int width) {
    if (8 * warp_in_block() < width) Quarter(lines, width, thread_in_block() / 4).widen();
  }
};

}  // namespace c128::attention::decode

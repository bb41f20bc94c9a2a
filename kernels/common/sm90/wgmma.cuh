// A warpgroup's asynchronous matrix product: d[64, N] += a[64, 16] · b[16, N], in fp32.
//
// Element 4j + 2h + e of a thread's `d` is row 16·warp + 8h + lane/4, column 8j + 2·(lane%4) + e.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

namespace c128::sm90 {

// Which way a 128-byte line of an operand runs: along the summed dimension, or across it.
enum class Lines { kAlongSum, kAcrossSum };

// An operand in shared memory: swizzled lines, in chunks that lie `chunk_bytes` apart. Within a
// chunk, groups of eight lines lie kGroupBytes apart.
template <Lines kLines, int kGroupBytes = 1024>
class Operand {
 public:
  __device__ Operand(uint32_t address, uint32_t chunk_bytes)
      : start_(address >> 4), chunk_(chunk_bytes >> 4) {}

  // The descriptor of terms 16k to 16k + 15 of the sum.
  __device__ uint64_t operator[](int k) const {
    constexpr uint64_t kSwizzle128 = 1ull << 62, kEightLines = uint64_t(kGroupBytes >> 4) << 32;
    const uint32_t low = kLines == Lines::kAlongSum
                             ? start_ + k / 4 * chunk_ + k % 4 * (32 >> 4)
                             : start_ + k * (2 * kGroupBytes >> 4) + (chunk_ << 16);
    return kSwizzle128 | kEightLines | low;
  }

  // The same operand, but for a bit that the hardware ignores. Without it the compiler would keep
  // one product's descriptors for the next, and they do not fit the uniform registers.
  __device__ Operand again() const {
    static_assert(kLines == Lines::kAlongSum);
    Operand same = *this;
    same.start_ += 1 << 16;
    return same;
  }

  __device__ Operand after_chunks(int count) const {
    Operand rest = *this;
    rest.start_ += count * chunk_;
    return rest;
  }

  // For a product that is narrower than a chunk's 64 columns.
  __device__ Operand after_columns(int count) const {
    static_assert(kLines == Lines::kAcrossSum);
    Operand rest = after_chunks(count / 64);
    rest.start_ += count % 64 / 8;
    return rest;
  }

 private:
  uint32_t start_, chunk_;
};

using AlongSum = Operand<Lines::kAlongSum>;
using AcrossSum = Operand<Lines::kAcrossSum>;

template <class T>
struct PtxType;
template <>
struct PtxType<__nv_bfloat16> {
  static constexpr char kName[] = "bf16.bf16";
};
template <>
struct PtxType<__half> {
  static constexpr char kName[] = "f16.f16";
};

// Inline PTX must spell out every register: C128_LIST_N and C128_BIND_N do so for N columns.
// clang-format off
#define C128_LIST_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define C128_LIST_48 \
  C128_LIST_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23"
#define C128_LIST_64 \
  C128_LIST_48 \
  ", %24, %25, %26, %27, %28, %29, %30, %31"
#define C128_LIST_128 \
  C128_LIST_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49," \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define C128_LIST_192 \
  C128_LIST_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81," \
  "%82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define C128_LIST_256 \
  C128_LIST_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110," \
  "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125," \
  "%126, %127"
#define C128_BIND_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define C128_BIND_32(i) C128_BIND_8(i), C128_BIND_8(i + 4), C128_BIND_8(i + 8), C128_BIND_8(i + 12)
#define C128_BIND_48(i) C128_BIND_32(i), C128_BIND_8(i + 16), C128_BIND_8(i + 20)
#define C128_BIND_64(i) C128_BIND_32(i), C128_BIND_32(i + 16)
#define C128_BIND_128(i) C128_BIND_64(i), C128_BIND_64(i + 32)
#define C128_BIND_192(i) C128_BIND_128(i), C128_BIND_64(i + 64)
#define C128_BIND_256(i) C128_BIND_128(i), C128_BIND_128(i + 64)

#define C128_WGMMA(N, ADD, TYPE, OPERANDS, ...)                                              \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADD ", 0;\n"                            \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE " {" C128_LIST_##N "}, " \
               OPERANDS "; }"                                                                \
               : C128_BIND_##N(0) : "r"(int(add)), "C"(PtxType<T>::kName), __VA_ARGS__)

// Step k of a product of two operands in shared memory. Without `add`, d is overwritten.
template <class T, int N, Lines kA, int kGroupA, Lines kB, int kGroupB>
__device__ void wgmma(float* d, Operand<kA, kGroupA> a, Operand<kB, kGroupB> b, int k, bool add) {
#define C128_INPUTS "l"(a[k]), "l"(b[k]), "n"(int(kA)), "n"(int(kB))
  static_assert(N == 32 || N == 48 || N == 64 || N == 128 || N == 192 || N == 256);
  if constexpr (N == 32) C128_WGMMA(32, "%16", "%17", "%18, %19, add, 1, 1, %20, %21", C128_INPUTS);
  if constexpr (N == 48) C128_WGMMA(48, "%24", "%25", "%26, %27, add, 1, 1, %28, %29", C128_INPUTS);
  if constexpr (N == 64) C128_WGMMA(64, "%32", "%33", "%34, %35, add, 1, 1, %36, %37", C128_INPUTS);
  if constexpr (N == 128) C128_WGMMA(128, "%64", "%65", "%66, %67, add, 1, 1, %68, %69", C128_INPUTS);
  if constexpr (N == 192) C128_WGMMA(192, "%96", "%97", "%98, %99, add, 1, 1, %100, %101", C128_INPUTS);
  if constexpr (N == 256) C128_WGMMA(256, "%128", "%129", "%130, %131, add, 1, 1, %132, %133", C128_INPUTS);
#undef C128_INPUTS
}

// The same with the step's part of `a` in registers: four packed pairs in the order of d's elements.
template <class T, int N, Lines kB, int kGroupB>
__device__ void wgmma(float* d, uint4 a, Operand<kB, kGroupB> b, int k, bool add) {
#define C128_INPUTS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b[k]), "n"(int(kB))
  static_assert(N == 32 || N == 48 || N == 64);
  if constexpr (N == 32) C128_WGMMA(32, "%16", "%17", "{%18, %19, %20, %21}, %22, add, 1, 1, %23", C128_INPUTS);
  if constexpr (N == 48) C128_WGMMA(48, "%24", "%25", "{%26, %27, %28, %29}, %30, add, 1, 1, %31", C128_INPUTS);
  if constexpr (N == 64) C128_WGMMA(64, "%32", "%33", "{%34, %35, %36, %37}, %38, add, 1, 1, %39", C128_INPUTS);
#undef C128_INPUTS
}

// Step k of a product in e4m3. It takes 32 terms of the sum, which are as many bytes.
template <int N>
__device__ void wgmma_fp8(float* d, AlongSum a, AlongSum b, int k, bool add) {
#define C128_WGMMA_FP8(N, ADD, OPERANDS)                                                       \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADD ", 0;\n"                              \
               "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" C128_LIST_##N "}, " \
               OPERANDS ", add, 1, 1; }"                                                       \
               : C128_BIND_##N(0) : "r"(int(add)), "l"(a[k]), "l"(b[k]))
  static_assert(N == 32 || N == 64 || N == 128);
  if constexpr (N == 32) C128_WGMMA_FP8(32, "%16", "%17, %18");
  if constexpr (N == 64) C128_WGMMA_FP8(64, "%32", "%33, %34");
  if constexpr (N == 128) C128_WGMMA_FP8(128, "%64", "%65, %66");
#undef C128_WGMMA_FP8
}
// clang-format on

// Keeps the compiler from moving a use of these registers across this point.
template <int kCount>
__device__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

// Opens a batch of products, after ordinary writes to their registers.
template <class... Arrays>
__device__ void wgmma_begin(Arrays&... written) {
  (pin(written), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending batches are still running.
template <int kPending = 0, class... Arrays>
__device__ void wgmma_wait(Arrays&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(results), ...);
}

}  // namespace c128::sm90

// Loads, stores and asynchronous copies that address shared memory directly.
#pragma once

#include "common/sm90/tma.cuh"

namespace c128::sm90 {

// The offset of a line's 16-byte piece under the swizzle.
__device__ inline uint32_t swizzled(int line, int piece) {
  return line * kLineBytes + (piece ^ line % 8) * 16;
}

__device__ inline uint4 load_shared(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

__device__ inline void store_shared(uint32_t address, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

// Four 8 × 8 matrices. Each thread gives the address of one of their 32 rows.
__device__ inline uint4 load_matrices(uint32_t address) {
  uint4 pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
               : "r"(address)
               : "memory");
  return pairs;
}

__device__ inline void store_matrices(uint32_t address, uint4 pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
               : "memory");
}

__device__ inline void store_transposed(uint32_t address, uint4 pairs) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
      : "memory");
}

// Starts a copy of 4, 8 or 16 bytes, of which only the last can bypass L1. If the source's
// `row` is negative it is not read, and the target gets zeros.
template <int kBytes = 16>
__device__ void copy_async(uint32_t target, const void* source, int row) {
  static constexpr char kCache[] = {'c', kBytes == 16 ? 'g' : 'a', 0};
  asm volatile(
      "{ .reg .pred absent; setp.lt.s32 absent, %2, 0;\n"
      "cp.async.%4.shared.global [%0], [%1], %3, absent; }" ::"r"(target),
      "l"(source), "r"(row), "n"(kBytes), "C"(kCache)
      : "memory");
}

}  // namespace c128::sm90

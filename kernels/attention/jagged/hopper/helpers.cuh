// What the kernels need and TileLang has no words for.
//
// A fragment is passed as a thread's registers, in the layout of `wgmma`: element 4j + 2h + e is
// row 16 · warp + 8h + lane / 4, column 8j + 2 · (lane % 4) + e.

__device__ __forceinline__ uint32_t pack_as(const bfloat16_t*, float a, float b) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(a, b);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ __forceinline__ uint32_t pack_as(const half_t*, float a, float b) {
  const __half2 pair = __floats2half2_rn(a, b);
  return reinterpret_cast<const uint32_t&>(pair);
}

// Rounds an fp32 fragment into rows `row + missing` and on of `tensor`. A row's four threads first
// transpose their pieces, since stores of 16 bytes are three times as fast as those of 4.
template <int kColumns, class Element>
__device__ __forceinline__ void store_fragment(const float* fragment, Element* tensor, int64_t row,
                                               int64_t row_stride, int missing) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16 + lane / 4;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    uint4* target =
        reinterpret_cast<uint4*>(tensor + (row + first + 8 * h) * row_stride) + lane % 4;
#pragma unroll
    for (int j = 0; j < kColumns / 8; j += 4) {
      uint32_t x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x[i] = pack_as(tensor, fragment[4 * (j + i) + 2 * h], fragment[4 * (j + i) + 2 * h + 1]);
      }
#pragma unroll
      for (int swap = 0; swap < 4; ++swap) {
        const int bit = 1 + swap / 2, i = swap % 2 * (3 - bit);
        const bool is_upper = lane & bit;
        const uint32_t traded = __shfl_xor_sync(~0u, is_upper ? x[i] : x[i + bit], bit);
        x[i] = is_upper ? traded : x[i], x[i + bit] = is_upper ? x[i + bit] : traded;
      }
      if (first + 8 * h >= missing) target[j] = {x[0], x[1], x[2], x[3]};
    }
  }
}

// Copies a 16-bit fragment to shared memory, where each 64 columns are kRows swizzled lines.
template <int kRows, int kColumns>
__device__ __forceinline__ void share_fragment(const void* fragment, void* lines) {
  const uint32_t* x = static_cast<const uint32_t*>(fragment);
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
  const uint32_t first = __cvta_generic_to_shared(lines) + 128 * row + 16 * (lane / 16 ^ lane % 8);
#pragma unroll
  for (int k = 0; k < kColumns / 16; ++k, x += 4) {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     (first ^ k % 4 * 32) + k / 4 * kRows * 128),
                 "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                 : "memory");
  }
}

// Waits until `flag` holds `value`. The TMA then sees what it wrote before `set_flag`.
__device__ __forceinline__ void wait_for_flag(const void* flag, int value) {
  int seen;
  do {
    asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
  } while (seen != value);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Sets `flag` once the thread's bulk stores are complete.
__device__ __forceinline__ void set_flag(void* flag, int value) {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  asm volatile("fence.proxy.async.global;" ::: "memory");
  asm volatile("st.release.gpu.b32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// Has the TMA store or add `count` floats of shared memory, and returns when it has read them.
__device__ __forceinline__ void bulk_store(void* target, const void* source, int count, bool add) {
  const uint32_t from = __cvta_generic_to_shared(source), bytes = count * sizeof(float);
  if (add) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
        "r"(from), "r"(bytes)
        : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
                 "r"(from), "r"(bytes)
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

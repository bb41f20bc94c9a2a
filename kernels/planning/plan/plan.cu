// Validates a batch's offsets and writes its table. One block walks the sequences, since each
// entry_row is a sum over all the earlier ones.
#include "common/cuda.cuh"

// What the assertions call the offsets. Their messages are constants, so each name is a build.
#ifndef OFFSETS_NAME
#define OFFSETS_NAME offsets
#endif
#define QUOTED_TOKEN(token) #token
#define QUOTED(macro) QUOTED_TOKEN(macro)

namespace c128 {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / 32;

// A strided vector of int32 or int64, so that one library serves both.
struct Integers {
  const void* first = nullptr;
  int64_t stride = 0;
  bool is_wide = false;

  static Integers of(const Tensor& tensor) {
    if (tensor.dtype().bits == 64) return {data<int64_t>(tensor), tensor.stride(0), true};
    return {data<int32_t>(tensor), tensor.stride(0), false};
  }

  __device__ int64_t operator[](int64_t i) const {
    return is_wide ? static_cast<const int64_t*>(first)[i * stride]
                   : static_cast<const int32_t*>(first)[i * stride];
  }
};

struct BlockSums {
  int before;  // over the lower threads
  int total;
};

__device__ BlockSums block_sums(int value) {
  __shared__ int warp_totals[kWarps];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;

  int running = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int lower = __shfl_up_sync(kWholeWarp, running, distance);
    if (lane >= distance) running += lower;
  }
  __syncthreads();  // the last call's readers are done
  if (lane == 31) warp_totals[warp] = running;
  __syncthreads();

  BlockSums sums{running - value, 0};
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    if (other < warp) sums.before += warp_totals[other];
    sums.total += warp_totals[other];
  }
  return sums;
}

__global__ void __launch_bounds__(kThreads)
    plan_kernel(Integers offsets, Integers lengths, bool has_holes, int64_t sequences, int64_t rows,
                int ratio, Sequence* table) {
  await_earlier_kernels();
  admit_next_kernel();

  int entry_row = 0;
  for (int64_t first = 0; first < sequences; first += kThreads) {
    const int64_t index = first + threadIdx.x;
    int64_t start = 0, length = 0;
    if (index < sequences) {
      start = offsets[index];
      const int64_t end = offsets[index + 1];
      length = has_holes ? lengths[index] : end - start;
      C128_DEVICE_ASSERT(start <= end, QUOTED(OFFSETS_NAME) " must not decrease");
      C128_DEVICE_ASSERT(0 <= length && length <= end - start,
                         "lengths must lie between 0 and the distance to the next offset");
    }
    const BlockSums groups = block_sums(static_cast<int>(length) / ratio);
    if (index < sequences) {
      table[index] = {.query_row = static_cast<int>(start),
                      .length = static_cast<int>(length),
                      .position = 0,
                      .key_row = static_cast<int>(start),
                      .entry_row = entry_row + groups.before};
    }
    entry_row += groups.total;
  }

  if (threadIdx.x == 0) {
    C128_DEVICE_ASSERT(has_holes || offsets[0] == 0, QUOTED(OFFSETS_NAME) " must start at 0");
    C128_DEVICE_ASSERT(offsets[0] >= 0, QUOTED(OFFSETS_NAME) " must not be negative");
    C128_DEVICE_ASSERT(offsets[sequences] <= rows,
                       QUOTED(OFFSETS_NAME) " must end within the batch's rows");
  }
}

void plan(Tensor offsets, OptionalTensor lengths, int64_t rows, int ratio, Tensor table) {
  Stream(offsets).launch(
      plan_kernel, {.blocks = 1, .threads = kThreads, .starts_early = true}, Integers::of(offsets),
      lengths.has_value() ? Integers::of(lengths.value()) : Integers{}, lengths.has_value(),
      table.size(0), rows, ratio, reinterpret_cast<Sequence*>(data<int32_t>(table)));
}

}  // namespace
}  // namespace c128

C128_EXPORT(plan, c128::plan);

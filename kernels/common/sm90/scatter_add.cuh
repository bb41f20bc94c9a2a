// Adds rows of an accumulator to rows of a gradient that lie anywhere, with atomics.
//
// Their order is not fixed, and rounding would show it. For the same bits on every run, one launch
// finds each entry's largest part, and a second rounds the parts to 2^-30 of that and adds them in
// fp64. Those sums are exact, as a pass has under 2^22 parts. `settle` moves them to the total.
#pragma once

#include "common/sm90/fragment.cuh"

namespace c128::sm90::scatter {

constexpr int kKeys = 64;
constexpr int kWidth = std::min(kChannels, 2 * kChunk);  // a block's channels

using Rows = float[kKeys][kWidth + 8];  // the padding spreads a warp's stores over the banks

struct Sums {
  float* total;   // [E, D]
  double* exact;  // [E, D], zeros between passes; null unless the order must not matter
  float* peaks;   // [E], likewise
};

// A warp's 16 keys by the block's channels. Lanes 0 to 15 hold their rows of the entries, or -1.
struct Part {
  float values[kWidth / 2];
  int row;

  __device__ static int64_t start_of(int row) {
    return int64_t(row) * kChannels + blockIdx.x % (kChannels / kWidth) * kWidth;
  }

  // Calls visit(row, channel, value) for this thread's elements.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int own = __shfl_sync(kWholeWarp, row, 8 * h + lane() / 4);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        if (row_half(i) == h && own >= 0) visit(own, first_column() + column(i), values[i]);
      }
    }
  }
};

struct Add {
  __device__ static void apply(const Sums& sums, Rows& rows, const Part& part) {
    wait_for_stores();
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 2) {
      float* pair = &rows[tile_row(row_half(i))][first_column() + column(i)];
      *reinterpret_cast<float2*>(pair) = {part.values[i], part.values[i + 1]};
    }
    fence_async();
    if (part.row >= 0) {
      add_floats(sums.total + part.start_of(part.row),
                 shared_address(rows[16 * warp_in_group() + lane()]), kWidth);
    }
  }
};

struct FindPeaks {
  __device__ static void apply(const Sums& sums, Rows&, const Part& part) {
    float peaks[2] = {};
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const float size = isnan(part.values[i]) ? INFINITY : fabsf(part.values[i]);
      peaks[row_half(i)] = fmaxf(peaks[row_half(i)], size);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int own = __shfl_sync(kWholeWarp, part.row, 8 * h + lane() / 4);
      const int bits = __float_as_int(row_max(peaks[h]));
      if (own >= 0 && lane() % 4 == 0) atomicMax(reinterpret_cast<int*>(sums.peaks + own), bits);
    }
  }
};

struct AddExactly {
  __device__ static void apply(const Sums& sums, Rows&, const Part& part) {
    part.for_each([&](int row, int channel, float value) {
      const float power = __int_as_float(__float_as_int(__ldg(sums.peaks + row)) & 0x7f800000);
      const double coarse = power * (1.5 * (1 << 22));  // whose last bit is the step
      atomicAdd(sums.exact + part.start_of(row) + channel, (value + coarse) - coarse);
    });
  }
};

// A block for each entry.
__global__ void __launch_bounds__(kChannels) settle(const Sums sums) {
  const int64_t index = int64_t(blockIdx.x) * kChannels + threadIdx.x;
  if (!__syncthreads_or(sums.peaks[blockIdx.x] != 0)) return;
  sums.total[index] += sums.exact[index];
  sums.exact[index] = 0, sums.peaks[blockIdx.x] = 0;
}

}  // namespace c128::sm90::scatter

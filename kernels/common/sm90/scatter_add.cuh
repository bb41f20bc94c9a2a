// Adds rows of an accumulator to rows of a gradient that lie anywhere, with atomics.
//
// A thread adds 16 bytes at a time, so within each 16 channels the total is in the accumulator's
// order: channel 8b + 2q + e lies at 4q + 2b + e. `launch.py` puts them back.
//
// The order of atomics is not fixed, and rounding would show it. For the same bits on every run, a
// kernel is launched twice. The first launch finds the largest part of each row of the gradient.
// The second rounds the parts to 2^-30 of that and adds them in fp64. Those sums are exact in any
// order, as long as a launch has under 2^22 parts for a row. `settle` moves them to the total.
#pragma once

#include "common/sm90/fragment.cuh"

namespace c128::sm90::scatter {

enum class Mode { kAdd, kFindPeaks, kAddExactly };

struct Sums {
  static Sums from(const Record& r) {
    return {r.data<float>("total"), r.data<double>("exact"), r.data<float>("peaks")};
  }

  float* total;   // [E, D]
  double* exact;  // [E, D], zeros between launches; null unless the order must not matter
  float* peaks;   // [E], likewise
  Mode mode = Mode::kAdd;
};

// Each mode has a class. It is made from the rows of a warp's 16 keys, which lanes 0 to 15 hold,
// with -1 for none. It is then called with each kWidth columns of the accumulator, and the channel
// of the first.
constexpr int kWidth = 32;  // a cache line

// Eight threads hold two rows. They trade halves, so that each addition covers a whole cache line,
// which is 10% faster in attention's backward. A warp that kIsFull has no row of -1.
template <bool kIsFull>
class Add {
 public:
  __device__ Add(const Sums& sums, int row) : total_(sums.total + lane() % 8 * 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rows_[i / 2][i % 2] = __shfl_sync(kWholeWarp, row, i / 2 * 8 + lane() / 8 * 2 + i % 2);
    }
  }

  // The shuffles come first, since one would wait behind the additions before it.
  __device__ void operator()(const float* values, int channel) const {
    float of_row[2][2][4];
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int h = n / 4, e = n % 4, i = e / 2 * 4 + 2 * h + e % 2;
      const float left = values[i], right = values[i + 8];
      const float traded = __shfl_xor_sync(kWholeWarp, is_second_ ? left : right, 4);
      of_row[h][0][e] = is_second_ ? traded : left, of_row[h][1][e] = is_second_ ? right : traded;
    }
#pragma unroll
    for (int n = 0; n < 4; ++n) add(rows_[n / 2][n % 2], channel, of_row[n / 2][n % 2]);
  }

 private:
  __device__ void add(int row, int channel, const float (&x)[4]) const {
    asm volatile(
        "{ .reg .pred exists; setp.ge.s32 exists, %5, 0;\n"
        "@exists red.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(
            total_ + int64_t(row) * kKeyChannels + channel),
        "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(kIsFull ? 0 : row)
        : "memory");
  }

  float* total_;
  bool is_second_ = lane() & 4;
  int rows_[2][2];
};

__device__ inline int own_row(int row, int h) {
  return __shfl_sync(kWholeWarp, row, 8 * h + lane() / 4);
}

class FindPeaks {
 public:
  __device__ FindPeaks(const Sums& sums, int row)
      : peaks_(reinterpret_cast<int*>(sums.peaks)), rows_{own_row(row, 0), own_row(row, 1)} {}

  __device__ void operator()(const float* values, int channel) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const float size = isnan(values[i]) ? INFINITY : fabsf(values[i]);
      largest_[row_half(i)] = fmaxf(largest_[row_half(i)], size);
    }
    if (channel + kWidth < kKeyChannels) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int bits = __float_as_int(row_max(largest_[h]));
      if (rows_[h] >= 0 && lane() % 4 == 0) atomicMax(peaks_ + rows_[h], bits);
    }
  }

 private:
  int* peaks_;
  int rows_[2];
  float largest_[2] = {};
};

// A row's four threads add to adjacent numbers, so channel 8b + 2q + e lies at 8b + 4e + q here.
class AddExactly {
 public:
  __device__ AddExactly(const Sums& sums, int row)
      : exact_(sums.exact + lane() % 4), rows_{own_row(row, 0), own_row(row, 1)} {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      powers_[h] =
          __int_as_float(__float_as_int(__ldg(sums.peaks + max(rows_[h], 0))) & 0x7f800000);
    }
  }

  __device__ void operator()(const float* values, int channel) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (rows_[h] < 0) continue;
      const double coarse = powers_[h] * (1.5 * (1 << 22));  // whose last bit is the step
      double* target = exact_ + int64_t(rows_[h]) * kKeyChannels + channel;
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) {
        atomicAdd(target + 4 * i, (values[i / 2 * 4 + 2 * h + i % 2] + coarse) - coarse);
      }
    }
  }

 private:
  double* exact_;
  int rows_[2];
  float powers_[2];
};

// Calls body(add) with an object of the mode's class. ptxas branches around a predicated atomic,
// which `is_full` saves where no row is -1.
template <class Body>
__device__ void with_mode(const Sums& sums, int row, bool is_full, Body body) {
  if (sums.mode == Mode::kAdd) {
    is_full ? body(Add<true>(sums, row)) : body(Add<false>(sums, row));
  } else if (sums.mode == Mode::kFindPeaks) {
    body(FindPeaks(sums, row));
  } else {
    body(AddExactly(sums, row));
  }
}

// Moves the exact sums to the total. Each block takes one row.
__global__ void __launch_bounds__(kKeyChannels) settle(const Sums sums) {
  const int64_t first = int64_t(blockIdx.x) * kKeyChannels + threadIdx.x / 16 * 16;
  const int place = threadIdx.x % 16;
  if (!__syncthreads_or(sums.peaks[blockIdx.x] != 0)) return;
  sums.total[first + place % 4 * 4 + place / 4] += sums.exact[first + place];
  sums.exact[first + place] = 0, sums.peaks[blockIdx.x] = 0;
}

// Calls launch() for each mode that is needed. `sums` is an argument of the kernel that it starts.
template <class Launch>
void run(const Stream& stream, Sums& sums, unsigned rows, Launch launch) {
  if (!sums.exact) return launch();
  for (const Mode mode : {Mode::kFindPeaks, Mode::kAddExactly}) {
    sums.mode = mode;
    launch();
  }
  stream.launch(settle, {rows, kKeyChannels}, sums);
}

}  // namespace c128::sm90::scatter

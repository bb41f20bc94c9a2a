// The softmax pooling of one group by one block, whatever its rows are read from.
//
// A block takes a slice of the channels, 128 bytes of each row. Its threads form a grid of row
// lanes by channel lanes: a thread has four channels of every kRowLanes-th row, its strip. Each
// thread pools its strip, and the block merges the row lanes' partial results in a fixed order.
// So an entry's bits depend on its group alone.
#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>

#include "common.cuh"

namespace c128 {

// A thread's channels. Eight would double the partial results that the block has to merge.
constexpr int kWidth = 4;

struct alignas(16) Floats {
  float of_channel[kWidth];

  __device__ float& operator[](int c) { return of_channel[c]; }
  __device__ float operator[](int c) const { return of_channel[c]; }
};

template <class Visit>
__device__ __forceinline__ void for_channels(Visit visit) {
#pragma unroll
  for (int c = 0; c < kWidth; ++c) visit(c);
}

// A thread's channels of one row, as stored. They are kept as words: nvcc takes an array of 16-bit
// numbers apart as soon as it is loaded, which waits for the load and doubles the registers.
template <class T>
struct Packed;

template <>
struct Packed<float> {
  float4 words;

  static __device__ Packed of(Floats x) { return {{x[0], x[1], x[2], x[3]}}; }
  __device__ Floats floats() const { return {words.x, words.y, words.z, words.w}; }
};

template <>
struct Packed<__nv_bfloat16> {
  uint2 words;

  static __device__ Packed of(Floats x) { return {{word(x[0], x[1]), word(x[2], x[3])}}; }
  __device__ Floats floats() const {
    return {__uint_as_float(words.x << 16), __uint_as_float(words.x & 0xffff0000),
            __uint_as_float(words.y << 16), __uint_as_float(words.y & 0xffff0000)};
  }

  static __device__ unsigned word(float low, float high) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const unsigned&>(pair);
  }
};

template <>
struct Packed<__half> {
  uint2 words;

  static __device__ Packed of(Floats x) { return {{word(x[0], x[1]), word(x[2], x[3])}}; }
  __device__ Floats floats() const {
    const float2 low = __half22float2(reinterpret_cast<const __half2&>(words.x));
    const float2 high = __half22float2(reinterpret_cast<const __half2&>(words.y));
    return {low.x, low.y, high.x, high.y};
  }

  static __device__ unsigned word(float low, float high) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const unsigned&>(pair);
  }
};

template <class Input, int kRatio>
struct Tiling {
  static constexpr int kRows = kRatio;
  static constexpr int kChannels = 128 / sizeof(Input);
  static constexpr int kChannelLanes = kChannels / kWidth;
  // At least four rows a thread where the ratio allows, a thread for each channel, and at most 256.
  static constexpr int kRowLanes =
      std::clamp<int>(std::bit_ceil(unsigned{ceil_div(kRatio, 4)}), kWidth, 256 / kChannelLanes);
  static constexpr int kThreads = kRowLanes * kChannelLanes;
  static constexpr int kStripRows = ceil_div(kRatio, kRowLanes);
  // Longer strips would spill. They stay in memory, and are read through the cache at each use.
  static constexpr bool kInRegisters = kStripRows <= 8;
  // This sets the registers that a thread may use. A strip of fp32 has half the elements.
  static constexpr int kThreadsPerSm = sizeof(Input) == 4 ? 1024 : 512;
  // With 16 bits there is twice the arithmetic for each byte, so blocks stay on their SM, and fetch
  // a group ahead. In fp32 a block for each group is 4% faster.
  static constexpr bool kFetchesAhead = sizeof(Input) == 2 && kInRegisters;

  static __device__ int row_lane() { return threadIdx.x / kChannelLanes; }
  static __device__ int channel() { return threadIdx.x % kChannelLanes * kWidth; }  // in the slice

  // Calls `visit(i)` for each row i of this thread's strip.
  template <class Visit>
  static __device__ __forceinline__ void for_strip(Visit visit) {
#pragma unroll(kInRegisters ? kStripRows : 4)
    for (int i = 0; i < kStripRows; ++i) {
      if (kRatio % kRowLanes == 0 || row_lane() + i * kRowLanes < kRatio) visit(i);
    }
  }
};

// Rows at any stride that is a multiple of 16 bytes. Block x has slice x of each.
template <class Tile, class T>
struct SlicedMatrix {
  T* first;
  int64_t rows, stride;

  explicit SlicedMatrix(const Tensor& tensor)
      : first(data<T>(tensor)), rows(tensor.size(0)), stride(tensor.stride(0)) {}

  __device__ T* row(int64_t index) const { return first + index * stride; }
  __device__ T* slice(int64_t index) const { return row(index) + blockIdx.x * Tile::kChannels; }
};

// A thread's part of a group's rows in one tensor.
template <class Tile, class T>
class Strip {
 public:
  using Row = Packed<std::remove_const_t<T>>;

  // `slice` points at the block's first channel in the group's first row.
  __device__ __forceinline__ void aim(T* slice, int64_t row_stride) {
    first_ = slice + Tile::row_lane() * row_stride + Tile::channel();
    step_ = Tile::kRowLanes * row_stride;
  }

  __device__ __forceinline__ void load(T* slice, int64_t row_stride) {
    aim(slice, row_stride);
    if constexpr (Tile::kInRegisters) Tile::for_strip([&](int i) { held_[i] = in_memory(i); });
  }

  // For rows that are read once, which L2 may then drop first.
  __device__ __forceinline__ void stream(T* slice, int64_t row_stride) {
    aim(slice, row_stride);
    if constexpr (Tile::kInRegisters) {
      Tile::for_strip([&](int i) { held_[i].words = __ldcs(&in_memory(i).words); });
    }
  }

  __device__ __forceinline__ void store() {
    if constexpr (Tile::kInRegisters) Tile::for_strip([&](int i) { write(i, held_[i]); });
  }

  // nvcc would split a plain assignment into 4-byte stores.
  __device__ __forceinline__ void write(int i, Row row) { __stwb(&in_memory(i).words, row.words); }

  __device__ __forceinline__ Row& operator[](int i) {
    return Tile::kInRegisters ? held_[i] : in_memory(i);
  }

 private:
  __device__ __forceinline__ Row& in_memory(int i) const {
    return *reinterpret_cast<Row*>(const_cast<std::remove_const_t<T>*>(first_ + i * step_));
  }

  T* first_;
  int64_t step_;
  Row held_[Tile::kInRegisters ? Tile::kStripRows : 1];
};

// Subtracting before scaling keeps logits of 1e4 exact.
__device__ __forceinline__ float softmax_term(float logit, float peak) {
  return fast_exp2((logit - peak) * kLog2e);
}

// One channel of a group.
struct Pooled {
  float peak;   // the largest logit, and finite even if they are all -inf
  float scale;  // 1 over the sum of the softmax's terms, or 0 if they are all 0
  float value;  // the entry
};

// The block's shared memory for merging.
template <class Tile>
class Pool {
 public:
  // Pools this thread's strip. `logits(i)` and `values(i)` give its row i as floats. The block must
  // then call `merge`, and pass a barrier before it uses this pool again.
  template <class Logits, class Values>
  __device__ __forceinline__ void add_strip(Logits logits, Values values) {
    Floats peak, total{}, weighted{};
    for_channels([&](int c) { peak[c] = -FLT_MAX; });
    Tile::for_strip([&](int i) {
      const Floats logit = logits(i);
      for_channels([&](int c) { peak[c] = fmaxf(peak[c], logit[c]); });
    });
    Tile::for_strip([&](int i) {
      const Floats logit = logits(i), value = values(i);
      for_channels([&](int c) {
        const float term = softmax_term(logit[c], peak[c]);
        total[c] += term;
        weighted[c] = fmaf(term, value[c], weighted[c]);
      });
    });
    own(peaks_) = peak;
    own(totals_) = total;
    own(weighted_) = weighted;
  }

  // Calls `emit(channel, pooled)` once for each channel of the slice.
  template <class Emit>
  __device__ __forceinline__ void merge(Emit emit) {
    __syncthreads();
    const int channel = threadIdx.x / kMergers, merger = threadIdx.x % kMergers;
    float peak = -FLT_MAX, total = 0, weighted = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      peak = fmaxf(peak, peaks_[merger + i * kMergers][channel]);
    }
    peak = across_mergers(peak, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int lane = merger + i * kMergers;
      const float rescale = softmax_term(peaks_[lane][channel], peak);
      total = fmaf(rescale, totals_[lane][channel], total);
      weighted = fmaf(rescale, weighted_[lane][channel], weighted);
    }
    total = across_mergers(total, [](float a, float b) { return a + b; });
    weighted = across_mergers(weighted, [](float a, float b) { return a + b; });
    const float scale = total == 0 ? 0 : __fdividef(1, total);
    if (merger == 0) emit(channel, Pooled{peak, scale, weighted * scale});
  }

 private:
  // Neighbouring threads that merge one channel. The padding puts their rows in different banks.
  static constexpr int kMergers = Tile::kThreads / Tile::kChannels;
  using Partials = float[Tile::kRowLanes][Tile::kChannels + std::max(4, 32 / kMergers)];

  static __device__ __forceinline__ Floats& own(Partials& partials) {
    return reinterpret_cast<Floats&>(partials[Tile::row_lane()][Tile::channel()]);
  }

  template <class Combine>
  static __device__ __forceinline__ float across_mergers(float x, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < kMergers; distance *= 2) {
      x = combine(x, __shfl_xor_sync(kWholeWarp, x, distance));
    }
    return x;
  }

  alignas(16) Partials peaks_, totals_, weighted_;
};

}  // namespace c128

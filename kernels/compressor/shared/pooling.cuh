// The softmax pooling of one span by one block, whatever its rows are read from. A span is the rows
// of an entry: its group, after the one before if they overlap.
//
// A block takes a slice of the channels, 128 bytes of each row. Its threads form a grid of row
// lanes by channel lanes: a thread has four channels of every kRowLanes-th row, its strip. Each
// thread pools its strip, and the block merges the row lanes' partial results in a fixed order.
// So an entry's bits depend on its span alone.
//
// A short span gives such a block too little to fetch at once. So in the solo tiling a block is one
// warp, and one thread pools the whole span. It adds in the same order, and gets the same bits.
#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>
#include <functional>

#include "common/cuda.cuh"

namespace c128 {

// The channels of one thread. Eight would double the partial results that the block has to merge.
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

// A zero offset that takes no room, since a spare field changes the backward's register allocation.
struct NoJump {
  __device__ NoJump(int64_t = 0) {}
  __device__ operator int64_t() const { return 0; }
};

// How a block's threads share a span. With kJumps, the second half of its rows has another offset
// than the first, as overlapping groups need.
template <class Input, int kSpan, bool kSolo = false, bool kJumps = false, int kSliceBytes = 128>
struct Tiling {
  static_assert(!kSolo || kSpan <= 8, "a solo thread holds its span in registers");

  using Jump = std::conditional_t<kJumps, int64_t, NoJump>;

  static constexpr int kRows = kSpan;
  // At least four rows a thread where the span allows, a thread for each channel, and at most 256.
  static constexpr int kRowLanes =
      kSolo ? 1
            : std::clamp<int>(std::bit_ceil(unsigned{ceil_div(kSpan, 4)}), kWidth,
                              256 / (128 / sizeof(Input) / kWidth));
  // A narrower slice has the same row lanes, and so gives the same bits. It is at least a warp.
  static constexpr int kChannels =
      std::max<int>(kSliceBytes / sizeof(Input), 32 * kWidth / kRowLanes);
  static constexpr int kChannelLanes = kChannels / kWidth;
  static constexpr int kThreads = kRowLanes * kChannelLanes;
  static constexpr int kStripRows = ceil_div(kSpan, kRowLanes);
  // Longer strips would spill. They stay in memory, and are read through the cache at each use.
  static constexpr bool kInRegisters = kStripRows <= 8;
  // This sets the registers that a thread may use. A strip of four rows needs half as many.
  static constexpr int kThreadsPerSm =
      (kSolo || sizeof(Input) == 4) && kStripRows <= 4 ? 1024 : 512;
  // With 16 bits there is twice the arithmetic for each byte, so blocks stay on their SM, and fetch
  // a group ahead. In fp32 a block for each group is 4% faster.
  static constexpr bool kFetchesAhead = sizeof(Input) == 2 && kInRegisters;

  static __device__ int row_lane() { return kSolo ? 0 : threadIdx.x / kChannelLanes; }
  static __device__ int channel() { return threadIdx.x % kChannelLanes * kWidth; }  // in the slice

  // Whether row i of this thread's strip is in the second half of the span.
  static __device__ bool is_late(int i) { return row_lane() + i * kRowLanes >= kSpan / 2; }

  // Calls `visit(i)` for each row i of this thread's strip.
  template <class Visit>
  static __device__ __forceinline__ void for_strip(Visit visit) {
#pragma unroll(kInRegisters ? kStripRows : 4)
    for (int i = 0; i < kStripRows; ++i) {
      if (kSpan % kRowLanes == 0 || row_lane() + i * kRowLanes < kSpan) visit(i);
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

// A block's slice of a span's rows in one tensor.
template <class T>
struct SpanRows {
  T* first;
  int64_t stride;
  int64_t jump;  // how much further on the second half of the rows lies
};

// A thread's part of those.
template <class Tile, class T>
class Strip {
 public:
  using Row = Packed<std::remove_const_t<T>>;

  __device__ __forceinline__ void aim(SpanRows<T> rows) {
    first_ = rows.first + Tile::row_lane() * rows.stride + Tile::channel();
    step_ = Tile::kRowLanes * rows.stride;
    jump_ = rows.jump;
  }

  __device__ __forceinline__ void load(SpanRows<T> rows) {
    aim(rows);
    if constexpr (Tile::kInRegisters) Tile::for_strip([&](int i) { held_[i] = in_memory(i); });
  }

  // For rows that are read once, which L2 may then drop first.
  __device__ __forceinline__ void stream(SpanRows<T> rows) {
    aim(rows);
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
    T* row = first_ + i * step_ + (Tile::is_late(i) ? int64_t{jump_} : 0);
    return *reinterpret_cast<Row*>(const_cast<std::remove_const_t<T>*>(row));
  }

  T* first_;
  int64_t step_;
  [[no_unique_address]] typename Tile::Jump jump_;
  Row held_[Tile::kInRegisters ? Tile::kStripRows : 1];
};

// Subtracting before scaling keeps logits of 1e4 exact.
__device__ __forceinline__ float softmax_term(float logit, float peak) {
  return fast_exp2((logit - peak) * kLog2e);
}

// One channel of a span.
struct Pooled {
  float peak;   // the largest logit, and finite even if they are all -inf
  float scale;  // 1 over the sum of the softmax's terms, or 0 if they are all 0
  float value;  // the entry
};

// A row lane's sums, for a thread's channels or for one.
template <class T>
struct Partial {
  T peak, total, weighted;
};

// Sums the rows that `for_rows` visits. `logits(i)` and `values(i)` give row i as floats.
template <class ForRows, class Logits, class Values>
__device__ __forceinline__ Partial<Floats> sum_rows(ForRows for_rows, Logits logits,
                                                    Values values) {
  Floats peak, total{}, weighted{};
  for_channels([&](int c) { peak[c] = -FLT_MAX; });
  for_rows([&](int i) {
    const Floats logit = logits(i);
    for_channels([&](int c) { peak[c] = fmaxf(peak[c], logit[c]); });
  });
  for_rows([&](int i) {
    const Floats logit = logits(i), value = values(i);
    for_channels([&](int c) {
      const float term = softmax_term(logit[c], peak[c]);
      total[c] += term;
      weighted[c] = fmaf(term, value[c], weighted[c]);
    });
  });
  return {peak, total, weighted};
}

// Combines a number of each of kThreads neighbouring threads, in a fixed order.
template <int kThreads, class Combine>
__device__ __forceinline__ float across(float x, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kThreads; distance *= 2) {
    x = combine(x, __shfl_xor_sync(kWholeWarp, x, distance));
  }
  return x;
}

// Merges one channel in kMergers neighbouring threads, each of which has kWidth row lanes' sums.
// The first of them calls `emit(pooled)`.
template <int kMergers, class PartialOf, class Emit>
__device__ __forceinline__ void merge_lanes(PartialOf partial_of, Emit emit) {
  float peak = -FLT_MAX, total = 0, weighted = 0;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) peak = fmaxf(peak, partial_of(i).peak);
  peak = across<kMergers>(peak, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const float rescale = softmax_term(partial_of(i).peak, peak);
    total = fmaf(rescale, partial_of(i).total, total);
    weighted = fmaf(rescale, partial_of(i).weighted, weighted);
  }
  total = across<kMergers>(total, std::plus{});
  weighted = across<kMergers>(weighted, std::plus{});
  const float scale = total == 0 ? 0 : __fdividef(1, total);
  if (threadIdx.x % kMergers == 0) emit(Pooled{peak, scale, weighted * scale});
}

// Pools a solo thread's span, and calls `emit(c, pooled)` for each of its channels.
template <class Tile, class Logits, class Values, class Emit>
__device__ __forceinline__ void pool_solo(Logits logits, Values values, Emit emit) {
  Partial<Floats> lanes[kWidth];
#pragma unroll
  for (int lane = 0; lane < kWidth; ++lane) {
    const auto for_rows = [&](auto visit) {
#pragma unroll
      for (int i = lane; i < Tile::kRows; i += kWidth) visit(i);
    };
    lanes[lane] = sum_rows(for_rows, logits, values);
  }
  for_channels([&](int c) {
    const auto partial_of = [&](int i) {
      return Partial<float>{lanes[i].peak[c], lanes[i].total[c], lanes[i].weighted[c]};
    };
    merge_lanes<1>(partial_of, [&](Pooled pooled) { emit(c, pooled); });
  });
}

// The block's shared memory for merging.
template <class Tile>
class Pool {
 public:
  // Sums this thread's strip. The block must then call `merge`, and pass a barrier before it uses
  // this pool again.
  template <class Logits, class Values>
  __device__ __forceinline__ void add_strip(Logits logits, Values values) {
    const auto sums = sum_rows([](auto visit) { Tile::for_strip(visit); }, logits, values);
    own(peaks_) = sums.peak;
    own(totals_) = sums.total;
    own(weighted_) = sums.weighted;
  }

  // Calls `emit(channel, pooled)` once for each channel of the slice.
  template <class Emit>
  __device__ __forceinline__ void merge(Emit emit) {
    __syncthreads();
    const int channel = threadIdx.x / kMergers, merger = threadIdx.x % kMergers;
    const auto partial_of = [&](int i) {
      const int lane = merger + i * kMergers;
      return Partial<float>{peaks_[lane][channel], totals_[lane][channel],
                            weighted_[lane][channel]};
    };
    merge_lanes<kMergers>(partial_of, [&](Pooled pooled) { emit(channel, pooled); });
  }

 private:
  // Neighbouring threads that merge one channel. The padding puts their rows in different banks.
  static constexpr int kMergers = ceil_div(Tile::kRowLanes, kWidth);
  using Partials = float[Tile::kRowLanes][Tile::kChannels + std::max(4, 32 / kMergers)];

  static __device__ __forceinline__ Floats& own(Partials& partials) {
    return reinterpret_cast<Floats&>(partials[Tile::row_lane()][Tile::channel()]);
  }

  alignas(16) Partials peaks_, totals_, weighted_;
};

}  // namespace c128

// Where the paged compressor's rows lie, and how a thread reads its channels of them.
#pragma once

#include "compressor/paged/records.cuh"
#include "compressor/shared/pooling.cuh"

namespace c128 {

using Buffer = BUFFER;
using Input = INPUT;
using Ape = APE;
using Output = OUTPUT;
constexpr int kRatio = RATIO;
constexpr int kHalves = OVERLAP ? 2 : 1;
constexpr int kSpan = kHalves * kRatio;

using Tile = Tiling<Input, kSpan>;
template <class T>
using Matrix = SlicedMatrix<Tile, T>;

// A row is kv and then score, each in kHalves runs of D channels.
enum Part { kKv, kScore };
constexpr int kRuns = 2 * kHalves;

template <class To, class From>
__device__ __forceinline__ Packed<To> cast(Packed<From> x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else {
    return Packed<To>::of(x.floats());
  }
}

// The first of this thread's channels.
template <class Slicing = Tile>
__device__ int own_channel() {
  return blockIdx.x * Slicing::kChannels + Slicing::channel();
}

template <class T>
__device__ __forceinline__ Packed<T> read(const T* channels) {
  return *reinterpret_cast<const Packed<T>*>(channels);
}

// The same, for a row that is read once.
template <class T>
__device__ __forceinline__ Packed<T> stream(const T* channels) {
  return {__ldcs(&reinterpret_cast<const Packed<T>*>(channels)->words)};
}

struct Pages {
  Buffer* first;
  int64_t count, page_stride, row_stride;

  explicit Pages(const Tensor& tensor)
      : first(data<Buffer>(tensor)),
        count(tensor.size(0)),
        page_stride(tensor.stride(0)),
        row_stride(tensor.stride(1)) {}

  __device__ bool has(int page) const { return page >= 0 && page < count; }

  __device__ Buffer* row(int page, int row) const {
    return first + page * page_stride + row * row_stride;
  }
};

struct State {
  Pages buffer;
  Matrix<const Input> input;
  Matrix<const Ape> ape;
  Matrix<Output> out;
  int channels;
  bool zero_rest;
};

// A thread's channels of one input row, in every run.
class Token {
 public:
  __device__ __forceinline__ Token(const State& state, int64_t row, int channel, bool exists = true)
      : channel_(channel), exists_(exists) {
    if (!exists) return;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      runs_[run] = stream(state.input.row(row) + channel + run * state.channels);
    }
  }

  __device__ __forceinline__ void store(const State& state, int write_loc) const {
    if (!exists_) return;
    const bool is_inside = write_loc >= 0 && state.buffer.has(write_loc / kRatio);
    C128_DEVICE_ASSERT(is_inside, "a plan writes outside kv_buffer");
    Buffer* first = state.buffer.row(write_loc / kRatio, write_loc % kRatio) + channel_;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      auto* target = reinterpret_cast<Packed<Buffer>*>(first + run * state.channels);
      __stwb(&target->words, cast<Buffer>(runs_[run]).words);
    }
  }

  // As the last row of a span would be read back from the buffer.
  __device__ Packed<Input> as_stored(Part part) const {
    return cast<Input>(cast<Buffer>(runs_[part * kHalves + kHalves - 1]));
  }

 private:
  Packed<Input> runs_[kRuns];
  int channel_;
  bool exists_;
};

// The rows that one entry pools. Row j is absent, or in the buffer, or in the input.
struct Span : Group {
  template <class Record>
  __device__ explicit Span(Record record) : Group(record.template group<kRatio, kSpan>()) {}

  // With overlap the first R rows are the group before, which a first group lacks.
  static __device__ int half(int j) { return kHalves == 2 && j >= kRatio; }
  __device__ int first_row() const { return kHalves == 2 && seq_len <= kRatio ? kRatio : 0; }

  __device__ bool has_pages(const State& state) const {
    constexpr int kOwnRows = kSpan - kRatio;  // where its own group starts
    const bool reads_0 = first_row() < min(buffer_len, kOwnRows);
    const bool reads_1 = buffer_len > kOwnRows;
    return (!reads_0 || state.buffer.has(read_page_0)) &&
           (!reads_1 || state.buffer.has(read_page_1));
  }

  __device__ __forceinline__ void check(const State& state) const {
    C128_DEVICE_ASSERT(buffer_len <= kSpan, "a plan has a buffer_len over the rows of a group");
    C128_DEVICE_ASSERT(has_pages(state), "a plan reads a page outside kv_buffer");
    const int new_rows = kSpan - max(buffer_len, first_row());
    const bool has_rows =
        new_rows == 0 || (new_rows <= ragged_id + 1 && ragged_id < state.input.rows);
    C128_DEVICE_ASSERT(has_rows, "a plan reads a row outside kv_input");
    const bool is_new =
        kSpan - buffer_len <= seq_len && (buffer_len < kSpan || !must_have_new_rows);
    C128_DEVICE_ASSERT(seq_len % kRatio == 0 && is_new,
                       "a plan was made for another ratio or overlap");
    const bool reads_two_groups = buffer_len > kRatio && seq_len > kRatio;
    C128_DEVICE_ASSERT(!reads_two_groups || read_page_0 != read_page_1,
                       "a plan was made without overlap");
  }

  // Whether row j lies in memory as an Input, and so can be copied from `plain_slice`.
  __device__ bool is_plain(int j) const {
    return j >= first_row() && (std::is_same_v<Buffer, Input> || j >= buffer_len);
  }

  __device__ const Input* plain_slice(const State& state, Part part, int j) const {
    const Input* row = state.input.row(ragged_id - (kSpan - 1) + j) + run_of(state, part, j);
    if constexpr (std::is_same_v<Buffer, Input>) {
      if (j < buffer_len) row = reinterpret_cast<const Input*>(in_buffer(state, part, j));
    }
    return row + blockIdx.x * Tile::kChannels;
  }

  // Whether its rows are consecutive rows of the input, from `plain_slice(state, part, 0)`.
  __device__ bool is_new() const { return kHalves == 1 && buffer_len == 0; }

  // This thread's channels of a row that is not plain.
  __device__ __forceinline__ Packed<Input> other(const State& state, Part part, int j) const {
    if (!std::is_same_v<Buffer, Input> && j >= first_row()) {
      return cast<Input>(read(in_buffer(state, part, j) + own_channel()));
    }
    return absent(part);
  }

  static __device__ Packed<Input> absent(Part part) {
    const float x = part == kKv ? 0 : -INFINITY;
    return Packed<Input>::of({x, x, x, x});
  }

  __device__ const Buffer* in_buffer(const State& state, Part part, int j) const {
    const int page = j < kSpan - kRatio ? read_page_0 : read_page_1;
    return state.buffer.row(page, j - half(j) * kRatio) + run_of(state, part, j);
  }

  static __device__ const Ape* in_ape(const State& state, int j) {
    return state.ape.row(j - half(j) * kRatio) + half(j) * state.channels;
  }

 private:
  static __device__ int run_of(const State& state, Part part, int j) {
    return (part * kHalves + half(j)) * state.channels;
  }
};

// `kv(i)`, `score(i)` and `bias(i)` give row i of this thread's strip as floats.
template <class Slicing, class Rows, class Bias>
__device__ __forceinline__ void write_entry(Output* entry, Pool<Slicing>& pool, const Rows& kv,
                                            const Rows& score, const Bias& bias) {
  const auto logits = [&](int i) {
    Floats sum = score(i);
    for_channels([&](int c) { sum[c] += bias(i)[c]; });
    return sum;
  };
  pool.add_strip(logits, kv);
  Output* slice = entry + blockIdx.x * Slicing::kChannels;
  pool.merge([&](int channel, Pooled pooled) { slice[channel] = Output(pooled.value); });
}

__device__ __forceinline__ void leave_unfilled(const State& state, int row, int channel) {
  if (!state.zero_rest) return;
  __stwb(&reinterpret_cast<Packed<Output>*>(state.out.row(row) + channel)->words, {});
}

__device__ __forceinline__ void check_closing(const DecodeRecord& record) {
  C128_DEVICE_ASSERT(record.write_loc / kRatio == record.read_page_1,
                     "a plan closes a group in a page that it does not write");
}

}  // namespace c128

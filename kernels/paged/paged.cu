// The paged compressor. Built for RATIO, OVERLAP, and the types BUFFER, INPUT, APE and OUTPUT.
//
// Block (slice, share) serves that slice of the channels for the records share, share + shares, ...
// It pools a span as `compress` pools a group, so the two give the same bits.
#include "compress/staging.cuh"
#include "records.cuh"

namespace c128 {
namespace {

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

constexpr int kBlocksPerSm = Tile::kThreadsPerSm / Tile::kThreads;
constexpr bool kFetchesAhead = Tile::kFetchesAhead;

using Stage = StagedStrip<Tile, Input>;
constexpr int kStageBytes = kFetchesAhead ? 2 * Stage::kBytes : 0;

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

// This thread's channels in a slice of a row.
template <class T>
__device__ __forceinline__ Packed<T> read(const T* slice) {
  return *reinterpret_cast<const Packed<T>*>(slice + Tile::channel());
}

// The same, for a row that is read once.
template <class T>
__device__ __forceinline__ Packed<T> stream(const T* slice) {
  return {__ldcs(&reinterpret_cast<const Packed<T>*>(slice + Tile::channel())->words)};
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

  __device__ Buffer* slice(int page, int row) const {
    return first + page * page_stride + row * row_stride + blockIdx.x * Tile::kChannels;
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

// ---- Storing ----

// A thread's channels of one input row, in every run.
class Token {
 public:
  __device__ __forceinline__ Token(const State& state, int64_t row) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      runs_[run] = stream(state.input.slice(row) + run * state.channels);
    }
  }

  __device__ __forceinline__ void store(const State& state, int write_loc) const {
    const bool is_inside = write_loc >= 0 && state.buffer.has(write_loc / kRatio);
    C128_DEVICE_ASSERT(is_inside, "a plan writes outside kv_buffer");
    Buffer* first = state.buffer.slice(write_loc / kRatio, write_loc % kRatio) + Tile::channel();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      auto* target = reinterpret_cast<Packed<Buffer>*>(first + run * state.channels);
      __stwb(&target->words, cast<Buffer>(runs_[run]).words);
    }
  }

 private:
  Packed<Input> runs_[kRuns];
};

// Deals this block's records to its row lanes, so that their rows all move at once.
template <class Visit>
__device__ __forceinline__ void for_own_records(int count, Visit visit) {
  const int64_t first = blockIdx.y + Tile::row_lane() * gridDim.y;
#pragma unroll 1
  for (int64_t index = first; index < count; index += Tile::kRowLanes * gridDim.y) visit(index);
}

__device__ __forceinline__ void leave_unfilled(const State& state, int row) {
  if (!state.zero_rest) return;
  __stwb(&reinterpret_cast<Packed<Output>*>(state.out.slice(row) + Tile::channel())->words, {});
}

// ---- Pooling ----

// The rows that one entry pools. Row j is absent, or in the buffer, or in the input.
struct Span : Group {
  template <class Record>
  __device__ explicit Span(Record record) : Group(record.template group<kRatio, kSpan>()) {}

  // With overlap the first R rows are the group before, which a first group lacks.
  static __device__ int half(int j) { return kHalves == 2 && j >= kRatio; }
  __device__ int first_row() const { return kHalves == 2 && seq_len <= kRatio ? kRatio : 0; }

  __device__ __forceinline__ void check(const State& state) const {
    constexpr int kOwnRows = kSpan - kRatio;  // where its own group starts
    C128_DEVICE_ASSERT(buffer_len <= kSpan, "a plan has a buffer_len over the rows of a group");
    const bool reads_0 = first_row()<min(buffer_len, kOwnRows), reads_1 = buffer_len> kOwnRows;
    const bool has_pages =
        (!reads_0 || state.buffer.has(read_page_0)) && (!reads_1 || state.buffer.has(read_page_1));
    C128_DEVICE_ASSERT(has_pages, "a plan reads a page outside kv_buffer");
    const int new_rows = kSpan - max(buffer_len, first_row());
    const bool has_rows =
        new_rows == 0 || (new_rows <= ragged_id + 1 && ragged_id < state.input.rows);
    C128_DEVICE_ASSERT(has_rows, "a plan reads a row outside kv_input");
  }

  // Whether row j lies in memory as an Input, and so can be copied from `plain_slice`.
  __device__ bool is_plain(int j) const {
    return j >= first_row() && (std::is_same_v<Buffer, Input> || j >= buffer_len);
  }

  __device__ const Input* plain_slice(const State& state, Part part, int j) const {
    const Input* slice = state.input.slice(ragged_id - (kSpan - 1) + j);
    if constexpr (std::is_same_v<Buffer, Input>) {
      if (j < buffer_len) slice = reinterpret_cast<const Input*>(in_buffer(state, j));
    }
    return slice + run_of(state, part, j);
  }

  // This thread's channels of a row that is not plain.
  __device__ __forceinline__ Packed<Input> other(const State& state, Part part, int j) const {
    if (!std::is_same_v<Buffer, Input> && j >= first_row()) {
      return cast<Input>(read(in_buffer(state, j) + run_of(state, part, j)));
    }
    const float absent = part == kKv ? 0 : -INFINITY;
    return Packed<Input>::of({absent, absent, absent, absent});
  }

 private:
  __device__ const Buffer* in_buffer(const State& state, int j) const {
    return state.buffer.slice(j < kSpan - kRatio ? read_page_0 : read_page_1, j - half(j) * kRatio);
  }

  static __device__ int run_of(const State& state, Part part, int j) {
    return (part * kHalves + half(j)) * state.channels;
  }
};

constexpr int kNoRecord = -1;

// The records of this block that close a group, in turn. A warp looks at 32 at once, a lane each.
template <class Record>
class Closing {
 public:
  __device__ __forceinline__ int next(const State& state, Plan<Record> plan) {
    while (lanes_ == 0) {
      step_ += 32;
      if (record_of(0) >= plan.size) return kNoRecord;
      bool closes = false;
      if (const int64_t index = record_of(threadIdx.x % 32); index < plan.size) {
        const Span span(plan[index]);
        if ((closes = span.exists)) span.check(state);
      }
      lanes_ = __ballot_sync(kWholeWarp, closes);
    }
    const int lane = __ffs(lanes_) - 1;
    lanes_ &= lanes_ - 1;
    return record_of(lane);
  }

 private:
  __device__ int64_t record_of(int lane) const {
    return blockIdx.y + int64_t{step_ + lane} * gridDim.y;
  }

  int step_ = -32;
  unsigned lanes_ = 0;
};

// The row of the span that is row i of this thread's strip.
__device__ __forceinline__ int span_row(int i) { return Tile::row_lane() + i * Tile::kRowLanes; }

// A thread's strip, where `row(i)` gives its rows: in registers, or else asked for at each use.
template <class Row>
__device__ __forceinline__ auto strip_of(Row row) {
  if constexpr (Tile::kInRegisters) {
    decltype(row(0)) held[Tile::kStripRows];
    Tile::for_strip([&](int i) { held[i] = row(i); });
    return [=](int i) { return held[i].floats(); };
  } else {
    return [=](int i) { return row(i).floats(); };
  }
}

// The strip of a span's kv or score, where `plain(i)` gives those of its rows that are plain.
template <class Plain>
__device__ __forceinline__ auto strip_of(const State& state, Span span, Part part, Plain plain) {
  return strip_of([=, &state](int i) {
    return span.is_plain(span_row(i)) ? plain(i) : span.other(state, part, span_row(i));
  });
}

__device__ __forceinline__ auto bias_strip(const State& state) {
  return strip_of([&state](int i) {
    const int half = Span::half(span_row(i));
    return read(state.ape.slice(span_row(i) - half * kRatio) + half * state.channels);
  });
}

template <class Rows, class Bias>
__device__ __forceinline__ void write_entry(Output* entry, Pool<Tile>& pool, const Rows& kv,
                                            const Rows& score, const Bias& bias) {
  const auto logits = [&](int i) {
    Floats sum = score(i);
    for_channels([&](int c) { sum[c] += bias(i)[c]; });
    return sum;
  };
  pool.add_strip(logits, kv);
  pool.merge([&](int channel, Pooled pooled) { entry[channel] = Output(pooled.value); });
}

template <class Record>
__device__ __forceinline__ void pool_groups(const State& state, Plan<Record> plan) {
  __shared__ Pool<Tile> pools[kFetchesAhead ? 2 : 1];
  Closing<Record> closing;

  if constexpr (kFetchesAhead) {
    const Stage stages[] = {Stage(0), Stage(Stage::kBytes)};
    const auto fetch_next = [&] {
      const int index = closing.next(state, plan);
      if (index == kNoRecord) return index;
      const Span span(plan[index]);
      for (const Part part : {kScore, kKv}) {
        stages[part].gather([&](int j) { return span.is_plain(j); },
                            [&](int j) { return span.plain_slice(state, part, j); });
      }
      return index;
    };
    int next = fetch_next();
    const auto bias = bias_strip(state);
    for (int turn = 0; next != kNoRecord; turn ^= 1) {  // two pools save a barrier
      const Span span(plan[next]);
      const auto take = [&](Part part) {
        return strip_of(state, span, part, [&](int i) { return stages[part][i]; });
      };
      Stage::wait();
      const auto kv = take(kKv), score = take(kScore);
      __syncwarp();  // before a neighbour's next fetch
      Output* entry = state.out.slice(next);
      next = fetch_next();
      write_entry(entry, pools[turn], kv, score, bias);
    }
  } else {
    for (int index; (index = closing.next(state, plan)) != kNoRecord; __syncthreads()) {
      const Span span(plan[index]);
      const auto load = [&](Part part) {
        return strip_of(state, span, part, [=, &state](int i) {
          const Input* slice = span.plain_slice(state, part, span_row(i));
          return Tile::kInRegisters ? stream(slice) : read(slice);
        });
      };
      const auto score = load(kScore), kv = load(kKv);
      write_entry(state.out.slice(index), pools[0], kv, score, bias_strip(state));
    }
  }
}

// ---- Kernels ----

template <class Record>
__device__ __forceinline__ void start(Plan<Record> plan) {
  if (threadIdx.x == 0 && blockIdx.x == 0) prefetch_line(plan.records + blockIdx.y);
  await_earlier_kernels();
  admit_next_kernel();
}

__global__ void __launch_bounds__(Tile::kThreads, kBlocksPerSm)
    pool_kernel(const __grid_constant__ State state, Plan<CompressRecord> plan) {
  start(plan);
  pool_groups(state, plan);
  for_own_records(plan.size, [&](int index) {
    if (!Span(plan[index]).exists) leave_unfilled(state, index);
  });
}

// A kernel of its own, since it overwrites rows that any block of `pool_kernel` may read.
__global__ void __launch_bounds__(Tile::kThreads)
    write_kernel(const __grid_constant__ State state, Plan<WriteRecord> plan) {
  start(plan);
  for_own_records(plan.size, [&](int index) {
    const WriteRecord record = plan[index];
    if (record.ragged_id == kSkipped) return;
    C128_DEVICE_ASSERT(record.ragged_id < state.input.rows, "a plan reads a row outside kv_input");
    Token(state, record.ragged_id).store(state, record.write_loc);
  });
}

// If no group closes, a thread waits for memory once: for its record and its token together.
__global__ void __launch_bounds__(Tile::kThreads, kBlocksPerSm)
    decode_kernel(const __grid_constant__ State state, Plan<DecodeRecord> plan) {
  start(plan);
  bool any_closes = false;
  for_own_records(plan.size, [&](int index) {
    const Token token(state, index);
    const DecodeRecord record = plan[index];
    if (record.write_loc >= 0) token.store(state, record.write_loc);
    if (!Span(record).exists) return leave_unfilled(state, index);
    C128_DEVICE_ASSERT(record.write_loc / kRatio == record.read_page_1,
                       "a plan closes a group in a page that it does not write");
    any_closes = true;
  });
  // A block reads back only the channels that it has stored itself.
  if (__syncthreads_or(any_closes)) pool_groups(state, plan);
}

// ---- Launches ----

State state_of(const Tensor& kv_buffer, const Tensor& kv_input, const Tensor& ape,
               const Tensor& out, bool zero_rest) {
  return {Pages(kv_buffer),    Matrix<const Input>(kv_input), Matrix<const Ape>(ape),
          Matrix<Output>(out), static_cast<int>(out.size(1)), zero_rest};
}

Grid grid_of(const State& state, int64_t shares, size_t shared_bytes) {
  const dim3 blocks(state.channels / Tile::kChannels, std::min<int64_t>(shares, 65535));
  return {blocks, Tile::kThreads, shared_bytes, /*starts_early=*/true};
}

// As many as the GPU holds at once.
int64_t resident_shares(const Stream& stream, const State& state) {
  const int blocks = stream.multiprocessors() * kBlocksPerSm;
  return std::clamp<int64_t>(blocks / (state.channels / Tile::kChannels), !!state.out.rows,
                             state.out.rows);
}

void prefill(Tensor kv_buffer, Tensor kv_input, Tensor ape, Tensor plan_c, Tensor plan_w,
             Tensor out, bool zero_rest) {
  const Stream stream(ape);
  const State state = state_of(kv_buffer, kv_input, ape, out, zero_rest);
  const int64_t shares = kFetchesAhead ? resident_shares(stream, state) : plan_c.size(0);
  stream.launch(pool_kernel, grid_of(state, shares, kStageBytes), state,
                Plan<CompressRecord>(plan_c));
  stream.launch(write_kernel, grid_of(state, ceil_div(plan_w.size(0), Tile::kRowLanes), 0), state,
                Plan<WriteRecord>(plan_w));
}

void decode(Tensor kv_buffer, Tensor kv_input, Tensor ape, Tensor plan_d, Tensor out,
            bool zero_rest) {
  const Stream stream(ape);
  const State state = state_of(kv_buffer, kv_input, ape, out, zero_rest);
  const Grid grid = grid_of(state, resident_shares(stream, state), kStageBytes);
  stream.launch(decode_kernel, grid, state, Plan<DecodeRecord>(plan_d));
}

}  // namespace
}  // namespace c128

TVM_FFI_DLL_EXPORT_TYPED_FUNC(prefill, c128::prefill);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(decode, c128::decode);

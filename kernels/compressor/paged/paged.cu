// The paged compressor. Built for RATIO, OVERLAP, and the types BUFFER, INPUT, APE and OUTPUT.
//
// Block (slice, share) serves that slice of the channels for the records share, share + shares, ...
// It pools a span as `compress` pools a group, so the two give the same bits.
#include "compressor/paged/rows.cuh"
#include "compressor/paged/small_batch.cuh"
#include "compressor/shared/staging.cuh"

namespace c128 {
namespace {

constexpr int kBlocksPerSm = Tile::kThreadsPerSm / Tile::kThreads;
// nvcc 13.0 never finishes compiling a staged strip of one row.
constexpr bool kFetchesAhead = Tile::kFetchesAhead && Tile::kStripRows > 1;

using Stage = StagedStrip<Tile, Input>;
constexpr int kStageBytes = kFetchesAhead ? 2 * Stage::kBytes : 0;

// Spreads this block's records over its row lanes, so that their rows all move at once.
template <class Visit>
__device__ __forceinline__ void for_own_records(int count, Visit visit) {
  const int64_t first = blockIdx.y + Tile::row_lane() * gridDim.y;
#pragma unroll 1
  for (int64_t index = first; index < count; index += Tile::kRowLanes * gridDim.y) visit(index);
}

// ---- Pooling ----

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
  return strip_of(
      [&state](int i) { return read(Span::in_ape(state, span_row(i)) + own_channel()); });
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
        const auto slice_of = [&](int j) { return span.plain_slice(state, part, j); };
        if (span.is_new()) {
          stages[part].fetch({slice_of(0), state.input.stride});
        } else {
          stages[part].gather([&](int j) { return span.is_plain(j); }, slice_of);
        }
      }
      return index;
    };
    int next = fetch_next();
    const auto bias = bias_strip(state);
    for (int turn = 0; next != kNoRecord; turn ^= 1) {  // two buffers save a barrier
      const Span span(plan[next]);
      const auto take = [&](Part part) {
        return strip_of(state, span, part, [&](int i) { return stages[part][i]; });
      };
      Stage::wait();
      const auto kv = take(kKv), score = take(kScore);
      __syncwarp();  // before a neighbour's next fetch
      Output* entry = state.out.row(next);
      next = fetch_next();
      write_entry(entry, pools[turn], kv, score, bias);
    }
  } else {
    for (int index; (index = closing.next(state, plan)) != kNoRecord; __syncthreads()) {
      const Span span(plan[index]);
      const auto load = [&](Part part) {
        return strip_of(state, span, part, [=, &state](int i) {
          const Input* own = span.plain_slice(state, part, span_row(i)) + Tile::channel();
          return Tile::kInRegisters ? stream(own) : read(own);
        });
      };
      const auto score = load(kScore), kv = load(kKv);
      write_entry(state.out.row(index), pools[0], kv, score, bias_strip(state));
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

// Starts the block's first group on its way to L2, while the kernel before this one ends. The plan
// may not be written yet, so its record is a guess. The blocks of a share take whole rows in turn.
__device__ __forceinline__ void prefetch_group(const State& state, Plan<CompressRecord> plan) {
  constexpr int kWarps = Tile::kThreads / 32, kEarlyBlocks = 512;
  if (blockIdx.y * gridDim.x >= kEarlyBlocks || threadIdx.x % 32 != 0) return;
  const Span span(plan.guess(blockIdx.y));
  if (!span.exists || span.ragged_id >= state.input.rows) return;
#pragma unroll 1
  for (int back = blockIdx.x * kWarps + threadIdx.x / 32; back < min(kRatio, span.ragged_id + 1);
       back += gridDim.x * kWarps) {
    prefetch_bytes(state.input.row(span.ragged_id - back), kRuns * state.channels * sizeof(Input));
  }
}

__global__ void __launch_bounds__(Tile::kThreads, kBlocksPerSm)
    pool_kernel(const __grid_constant__ State state, Plan<CompressRecord> plan) {
  prefetch_group(state, plan);
  start(plan);
  pool_groups(state, plan);
  for_own_records(plan.size, [&](int index) {
    if (!Span(plan[index]).exists) leave_unfilled(state, index, own_channel());
  });
}

constexpr int kWriteWarps = 8;                   // a record each
constexpr int kWriteChannels = 4 * 32 * kWidth;  // that a warp takes

// A kernel of its own, since it overwrites rows that any block of `pool_kernel` may read. That
// kernel has awaited all earlier ones by the time this starts, so only the stores need to wait.
__global__ void __launch_bounds__(32 * kWriteWarps)
    write_kernel(const __grid_constant__ State state, Plan<WriteRecord> plan) {
  if (!state.out.rows) await_earlier_kernels();  // there was no `pool_kernel`
  admit_next_kernel();
  const int index = blockIdx.x * kWriteWarps + threadIdx.x / 32;
  const WriteRecord record = index < plan.size ? plan[index] : WriteRecord{kSkipped};
  const bool is_used = record.ragged_id != kSkipped;
  C128_DEVICE_ASSERT(!is_used || record.ragged_id < state.input.rows,
                     "a plan reads a row outside kv_input");
  const auto token = [&](int step) {
    const int channel = blockIdx.y * kWriteChannels + (32 * step + threadIdx.x % 32) * kWidth;
    return Token(state, record.ragged_id, channel, is_used && channel < state.channels);
  };
  const Token tokens[] = {token(0), token(1), token(2), token(3)};
  await_earlier_kernels();
#pragma unroll
  for (const Token& own : tokens) own.store(state, record.write_loc);
}

// If no group closes, a thread waits for memory once: for its record and its token together.
__global__ void __launch_bounds__(Tile::kThreads, kBlocksPerSm)
    decode_kernel(const __grid_constant__ State state, Plan<DecodeRecord> plan) {
  start(plan);
  bool any_closes = false;
  for_own_records(plan.size, [&](int index) {
    const Token token(state, index, own_channel());
    const DecodeRecord record = plan[index];
    record.check_ratio<kRatio>();
    if (record.write_loc >= 0) token.store(state, record.write_loc);
    if (!Span(record).exists) return leave_unfilled(state, index, own_channel());
    check_closing(record);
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

// The number of shares whose blocks the GPU holds at once.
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
  const Plan<WriteRecord> writes(plan_w);
  const dim3 blocks(ceil_div(writes.size, kWriteWarps), ceil_div(state.channels, kWriteChannels));
  stream.launch(write_kernel, {blocks, 32 * kWriteWarps, 0, /*starts_early=*/true}, state, writes);
}

void decode(Tensor kv_buffer, Tensor kv_input, Tensor ape, Tensor plan_d, Tensor out,
            bool zero_rest) {
  const Stream stream(ape);
  const State state = state_of(kv_buffer, kv_input, ape, out, zero_rest);
  const Plan<DecodeRecord> plan(plan_d);
  if constexpr (Tile::kInRegisters) {
    if (plan.size <= small_batch::kMostRecords) {
      const dim3 blocks(state.channels / small_batch::Narrow::kChannels, plan.size);
      return stream.launch(small_batch::kernel,
                           {blocks, small_batch::Narrow::kThreads, 0, /*starts_early=*/true}, state,
                           plan);
    }
  }
  stream.launch(decode_kernel, grid_of(state, resident_shares(stream, state), kStageBytes), state,
                plan);
}

}  // namespace
}  // namespace c128

C128_EXPORT(prefill, c128::prefill);
C128_EXPORT(decode, c128::decode);

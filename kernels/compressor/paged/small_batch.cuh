// The decode step of a few sequences, which is bound by memory latency. Each record gets many
// narrow blocks, and each block waits for memory only once: it reads its record speculatively while
// the previous kernel still runs, and then loads the true record together with the rows that the
// speculative one names.
#pragma once

#include "compressor/paged/rows.cuh"

namespace c128::small_batch {

constexpr int kMostRecords = 16;  // at 64 this kernel takes twice as long as the other

using Narrow = Tiling<Input, kSpan, /*kSolo=*/false, /*kJumps=*/false, /*kSliceBytes=*/32>;

__device__ __forceinline__ int span_row(int i) {
  return Narrow::row_lane() + i * Narrow::kRowLanes;
}

// A thread's strips of a span, but for the last row, which is not in the buffer yet.
class Strips {
 public:
  __device__ __forceinline__ void aim(const State& state, const Span& span) {
    is_readable_ = span.exists && span.has_pages(state);
    Narrow::for_strip([&](int i) {
      const int j = span_row(i), channel = own_channel<Narrow>();
      in_buffer_[i] = j < span.first_row() ? nullptr : span.in_buffer(state, kKv, j) + channel;
      in_ape_[i] = Span::in_ape(state, j) + channel;
    });
  }

  // This also keeps ptxas from leaving the work of `aim` until after the wait.
  __device__ __forceinline__ void prefetch(const State& state) const {
    if (!is_readable_) return;
    Narrow::for_strip([&](int i) {
      if (is_present(i)) prefetch_line(in_buffer_[i]), prefetch_line(scores(state, i));
      prefetch_line(in_ape_[i]);
    });
  }

  __device__ __forceinline__ void load(const State& state) {
    if (!is_readable_) return;
    Narrow::for_strip([&](int i) {
      if (is_present(i)) {
        rows_[kKv][i] = stream(in_buffer_[i]);
        rows_[kScore][i] = stream(scores(state, i));
      }
      bias_[i].words = __ldca(&reinterpret_cast<const Packed<Ape>*>(in_ape_[i])->words);
    });
  }

  __device__ __forceinline__ void pool(Output* entry, const Token& last) const {
    __shared__ Pool<Narrow> pool;
    const auto strip = [&](Part part) {
      return [&, part](int i) {
        const bool is_last = i == (kSpan - 1) / Narrow::kRowLanes && span_row(i) == kSpan - 1;
        return (is_last         ? last.as_stored(part)
                : is_present(i) ? cast<Input>(rows_[part][i])
                                : Span::absent(part))
            .floats();
      };
    };
    write_entry(entry, pool, strip(kKv), strip(kScore), [&](int i) { return bias_[i].floats(); });
  }

 private:
  __device__ bool is_present(int i) const { return kHalves == 1 || in_buffer_[i]; }

  __device__ const Buffer* scores(const State& state, int i) const {
    return in_buffer_[i] + kHalves * state.channels;
  }

  bool is_readable_;
  const Buffer* in_buffer_[Narrow::kStripRows];
  const Ape* in_ape_[Narrow::kStripRows];
  Packed<Buffer> rows_[2][Narrow::kStripRows];
  Packed<Ape> bias_[Narrow::kStripRows];
};

// The grid is (slices, records).
__global__ void __launch_bounds__(Narrow::kThreads)
    kernel(const __grid_constant__ State state, Plan<DecodeRecord> plan) {
  if constexpr (Narrow::kInRegisters) {
    const int index = blockIdx.y, channel = own_channel<Narrow>();
    const DecodeRecord guess = plan.guess(index);
    Strips strips;
    strips.aim(state, Span(guess));
    prefetch_line(state.input.row(index) + channel);
    strips.prefetch(state);
    await_earlier_kernels();
    admit_next_kernel();

    const DecodeRecord record = plan[index];
    const Token token(state, index, channel);
    strips.load(state);
    const Span span(record);
    if (record != guess) strips.aim(state, span), strips.load(state);

    if (Narrow::row_lane() == 0) {
      if (record.write_loc >= 0) token.store(state, record.write_loc);
      record.check_ratio<kRatio>();
      if (!span.exists) leave_unfilled(state, index, channel);
    }
    if (!span.exists) return;
    check_closing(record);
    span.check(state);
    strips.pool(state.out.row(index), token);
  }
}

}  // namespace c128::small_batch

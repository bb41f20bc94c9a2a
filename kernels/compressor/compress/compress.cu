// The compressor, forward and backward. Built for RATIO, OVERLAP, the tiling (SOLO or not), and the
// types INPUT, APE and OUTPUT.
//
// Block (slice, share) keeps its slice of ape in registers, and pools that slice for the entries
// share, share + shares, ... In the fp32 forward a share is one entry.
#include "compressor/shared/pooling.cuh"
#include "compressor/shared/staging.cuh"

namespace c128 {
namespace {

using Input = INPUT;
using Ape = APE;
using Output = OUTPUT;
constexpr int kRatio = RATIO;
constexpr bool kOverlap = OVERLAP, kSolo = SOLO;
constexpr int kHalves = kOverlap ? 2 : 1;  // runs of D channels in a row

using Tile = Tiling<Input, kHalves * kRatio, kSolo, kOverlap>;

// Threads on an SM. The backward holds a second span and the sums of grad_ape in its registers.
constexpr int kForwardThreads = Tile::kThreadsPerSm;
constexpr int kBackwardThreads = kSolo ? kForwardThreads / 2 : 256;

constexpr bool kFetchesAhead = Tile::kFetchesAhead;

template <class T>
using Matrix = SlicedMatrix<Tile, T>;

// Where an entry's span lies, in the one word that a shuffle moves.
struct Place {
  static constexpr int kPadding = -1;

  // The first row of the entry's own group. If there is no earlier group to overlap, it is stored
  // mirrored about kPadding, as a negative number.
  int word = kPadding;

  static __device__ int64_t mirrored(int64_t row) { return 2 * kPadding - row; }

  __device__ bool exists() const { return word != kPadding; }
  __device__ bool lacks_earlier() const { return kOverlap && word < 0; }
  __device__ int row() const { return lacks_earlier() ? mirrored(word) : word; }

  // Whether row i of this thread's strip is in the span.
  __device__ bool has(int i) const { return !lacks_earlier() || Tile::is_late(i); }
};

// With overlap a span is the left half of one group's rows, then the right half of the next one's.
// Where there is no earlier group its own stands in, so that every row may be read.
template <class T>
__device__ __forceinline__ SpanRows<T> span_at(Matrix<T> matrix, int64_t row,
                                               bool has_earlier = false) {
  if (!kOverlap) return {matrix.slice(row), matrix.stride, 0};
  const int64_t channels = gridDim.x * Tile::kChannels, back = has_earlier ? kRatio : 0;
  return {matrix.slice(row - back), matrix.stride, (back - kRatio) * matrix.stride + channels};
}

template <class T>
__device__ __forceinline__ SpanRows<T> span_at(Matrix<T> matrix, Place place) {
  return span_at(matrix, place.row(), !place.lacks_earlier());
}

struct Inputs {
  Matrix<const Input> kv, score;
  Matrix<const Ape> ape;
  Table table;
  int64_t entry_rows;

  __device__ __forceinline__ Place place_of(int64_t entry) const {
    if (entry >= entry_rows) return {};
    const Sequence sequence =
        table[table.last_index([=](const Sequence& s) { return s.entry_row <= entry; })];
    const int64_t start = (entry - sequence.entry_row) * kRatio - sequence.position;
    const int64_t row = sequence.key_row + start;
    const bool closes_here = start > -kRatio && start + kRatio <= sequence.length;
    const bool has_earlier = kOverlap && entry > sequence.entry_row;
    const int earlier_rows = has_earlier ? kRatio : 0;
    const bool exists = closes_here && row >= earlier_rows && row + kRatio <= kv.rows;
    const int64_t word = kOverlap && !has_earlier ? Place::mirrored(row) : row;
    return {static_cast<int>(exists ? word : Place::kPadding)};
  }

  // Whether an entry pools this half of a row, which is a sequence's token or lies before the next
  // one's. Empty sequences share their key_row with that next one.
  __device__ bool is_pooled(int64_t row, int half) const {
    const auto owner = [&](int64_t key_row) {
      return table.last_index([=](const Sequence& s) { return s.key_row <= key_row; });
    };
    const auto pools = [&](Sequence s) {
      const int64_t position = s.position + (row - s.key_row);
      const int64_t entry = position / kRatio + (kHalves - 1 - half);
      return position >= 0 && entry >= s.position / kRatio &&
             entry < (int64_t{s.position} + s.length) / kRatio;
    };
    const int index = owner(row);
    if (pools(table[index])) return true;
    return index + 1 < table.size && pools(table[owner(table[index + 1].key_row)]);
  }

  // Starts R rows on their way to L2. The blocks of a share take whole rows in turn. It saves 6% of
  // the bf16 backward. The forward gains only from it for its first group.
  __device__ __forceinline__ void prefetch(int64_t first_row) const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x % 32 != 0) return;
    const unsigned row_bytes = kHalves * gridDim.x * Tile::kChannels * sizeof(Input);
    const int warps = gridDim.x * (Tile::kThreads / 32);
#pragma unroll 1
    for (int j = blockIdx.x * (Tile::kThreads / 32) + threadIdx.x / 32; j < kRatio; j += warps) {
      if (first_row + j >= kv.rows) break;
      for (const Input* row : {kv.row(first_row + j), score.row(first_row + j)}) {
        prefetch_bytes(row, row_bytes);
      }
    }
#endif
  }

  __device__ __forceinline__ void prefetch_table() const {
    const int sequence = threadIdx.x * 6;  // about a cache line apart
    if (blockIdx.y == 0 && threadIdx.x < 32 && sequence < table.size) {
      prefetch_line(table.rows + sequence);
    }
  }
};

// The places of this block's spans, in turn. A warp looks up 32 at once, a lane each, which keeps
// the table's chain of dependent loads out of the main loop.
class Places {
 public:
  __device__ __forceinline__ Place next(const Inputs& in) {
    const int lane = step_ % 32;
    if (lane == 0) own_ = in.place_of(blockIdx.y + int64_t{step_ + threadIdx.x % 32} * gridDim.y);
    ++step_;
    return {__shfl_sync(kWholeWarp, own_.word, lane)};
  }

 private:
  int step_ = 0;
  Place own_;
};

using ApeStrip = Strip<Tile, const Ape>;

// A thread's strips of one span.
struct Span {
  Place place;
  Strip<Tile, const Input> kv, score;

  __device__ bool exists() const { return place.exists(); }

  __device__ __forceinline__ void load(const Inputs& in, Place where) {
    place = where;
    if (!exists()) return;
    score.stream(span_at(in.score, place));
    kv.stream(span_at(in.kv, place));
  }

  __device__ __forceinline__ Floats values(int i) {
    return (place.has(i) ? kv[i] : Packed<Input>{}).floats();
  }

  __device__ __forceinline__ Floats logits(int i, ApeStrip& ape) {
    const auto absent = Packed<Input>::of({-INFINITY, -INFINITY, -INFINITY, -INFINITY});
    Floats sum = (place.has(i) ? score[i] : absent).floats();
    const Floats bias = ape[i].floats();
    for_channels([&](int c) { sum[c] += bias[c]; });
    return sum;
  }

  // Calls `emit(channel, pooled)` for a solo thread's own channels, or else for one of the slice's.
  template <class Emit>
  __device__ __forceinline__ void pool(Pool<Tile>& shared, ApeStrip& ape, Emit emit) {
    const auto logits_of = [&](int i) { return logits(i, ape); };
    const auto values_of = [&](int i) { return values(i); };
    if constexpr (kSolo) {
      pool_solo<Tile>(logits_of, values_of, emit);
    } else {
      shared.add_strip(logits_of, values_of);
      shared.merge(emit);
    }
  }
};

// The span that a block pools next, on its way to shared memory.
class NextSpan {
 public:
  using Stage = StagedStrip<Tile, Input>;
  static constexpr int kSharedBytes = 2 * Stage::kBytes;

  __device__ __forceinline__ void fetch(const Inputs& in, Place place) {
    place_ = place;
    if (!place.exists()) return;
    score_.fetch(span_at(in.score, place));
    kv_.fetch(span_at(in.kv, place));
  }

  __device__ __forceinline__ Span take() {
    Span span{place_};
    Stage::wait();
    Tile::for_strip([&](int i) { span.kv[i] = kv_[i], span.score[i] = score_[i]; });
    __syncwarp();  // before a neighbour's next fetch
    return span;
  }

 private:
  Place place_;
  Stage kv_{0}, score_{Stage::kBytes};
};

__global__ void __launch_bounds__(Tile::kThreads, kForwardThreads / Tile::kThreads)
    forward_kernel(Inputs in, Matrix<Output> entries) {
  __shared__ Pool<Tile> pools[kFetchesAhead ? 2 : 1];

  in.prefetch_table();
  // Among several sequences' tails, this guess of the first group's rows costs more than it saves.
  if (kFetchesAhead && in.table.size == 1) in.prefetch(int64_t{blockIdx.y} * kRatio);
  await_earlier_kernels();
  admit_next_kernel();

  ApeStrip ape;
  const auto write = [&](int64_t entry, Span& span, Pool<Tile>& pool) {
    Output* out = entries.slice(entry);
    if constexpr (kSolo) {
      Floats values{};
      const auto keep = [&](int c, Pooled pooled) { values[c] = pooled.value; };
      if (span.exists()) span.pool(pool, ape, keep);
      auto* own = reinterpret_cast<Packed<Output>*>(out + Tile::channel());
      __stwb(&own->words, Packed<Output>::of(values).words);
    } else if (span.exists()) {
      span.pool(pool, ape, [&](int c, Pooled pooled) { out[c] = Output(pooled.value); });
    } else if (threadIdx.x < Tile::kChannels) {
      out[threadIdx.x] = Output(0.f);
    }
  };

  if constexpr (kFetchesAhead) {
    Places places;
    NextSpan next;
    next.fetch(in, places.next(in));
    ape.load(span_at(in.ape, 0));
    int turn = 0;  // alternating between two buffers saves a barrier
    for (int64_t entry = blockIdx.y; entry < entries.rows; entry += gridDim.y) {
      Span span = next.take();
      next.fetch(in, places.next(in));
      write(entry, span, pools[turn ^= span.exists()]);
    }
  } else if (const int64_t entry = int64_t{blockIdx.z} * gridDim.y + blockIdx.y;
             entry < entries.rows) {
    Span span;
    span.load(in, in.place_of(entry));
    ape.load(span_at(in.ape, 0));
    write(entry, span, pools[0]);
  }

  if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) {
    const Sequence last = in.table[in.table.size - 1];
    const int64_t needed = last.entry_row + (int64_t{last.position} + last.length) / kRatio;
    C128_DEVICE_ASSERT(needed <= entries.rows, "entries has too few rows for this batch");
  }
}

struct Gradients {
  Matrix<Input> kv, score;
  Ape* ape;
  Matrix<float> ape_shares;  // each share's sum over its own spans, one ape under another
};

// Writes the gradients of the rows in spans. The softmax is computed again, which costs no memory
// traffic and is more exact than the rounded entries.
__global__ void __launch_bounds__(Tile::kThreads, kBackwardThreads / Tile::kThreads)
    backward_kernel(Inputs in, Matrix<const Output> grad_entries, Gradients grad) {
  __shared__ Pool<Tile> pool;
  __shared__ Pooled merged[Tile::kChannels];

  in.prefetch(int64_t{blockIdx.y} * kRatio);  // a guess, as the table may not be written yet
  await_earlier_kernels();
  admit_next_kernel();

  ApeStrip ape;
  ape.load(span_at(in.ape, 0));
  Strip<Tile, float> grad_ape;
  grad_ape.aim(span_at(grad.ape_shares, int64_t{blockIdx.y} * kRatio));
  Tile::for_strip([&](int i) { grad_ape[i] = {}; });

  Places places;
  Span next;
  Packed<Output> next_grad;
  const auto load_next = [&](int64_t entry) {
    next.load(in, places.next(in));
    if (!next.exists()) return;
    next_grad = reinterpret_cast<const Packed<Output>&>(grad_entries.slice(entry)[Tile::channel()]);
    // An estimate of where the group after it lies.
    in.prefetch(next.place.row() + int64_t{gridDim.y} * kRatio);
  };

  load_next(blockIdx.y);
  for (int64_t entry = blockIdx.y; entry < grad_entries.rows; entry += gridDim.y) {
    Span span = next;
    const Packed<Output> grad_entry = next_grad;
    load_next(entry + gridDim.y);
    if (!span.exists()) continue;

    // A solo thread pools its own channels. Any other gets them from the threads that merge.
    Pooled pooled[kWidth];
    span.pool(pool, ape, [&](int c, Pooled one) { (kSolo ? pooled : merged)[c] = one; });
    if (!kSolo) __syncthreads();

    Floats scale = grad_entry.floats();
    for_channels([&](int c) {
      if (!kSolo) pooled[c] = merged[Tile::channel() + c];
      scale[c] *= pooled[c].scale;
    });

    Strip<Tile, Input> grad_kv, grad_score;
    grad_kv.aim(span_at(grad.kv, span.place));
    grad_score.aim(span_at(grad.score, span.place));
    Tile::for_strip([&](int i) {
      const Floats logits = span.logits(i, ape), values = span.values(i);
      Floats of_values, of_logits, sums = grad_ape[i].floats();
      for_channels([&](int c) {
        of_values[c] = softmax_term(logits[c], pooled[c].peak) * scale[c];
        of_logits[c] = of_values[c] * (values[c] - pooled[c].value);
        sums[c] += of_logits[c];
      });
      if (span.place.has(i)) {
        grad_kv.write(i, Packed<Input>::of(of_values));
        grad_score.write(i, Packed<Input>::of(of_logits));
      }
      grad_ape[i] = Packed<float>::of(sums);
    });
  }
  grad_ape.store();
}

constexpr int kFinishThreads = 256;

// Threads that add up one element of grad_ape. Small blocks leave it up to 2,000 shares.
constexpr int kAdders = Tile::kThreads <= 64 ? 8 : 1;

// Zeroes the gradients of tails and padding, and adds up grad_ape's shares in order.
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(Inputs in, Gradients grad, int channels) {
  await_earlier_kernels();
  admit_next_kernel();

  const int64_t thread = int64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * kFinishThreads;

  const int64_t ape_size = int64_t{Tile::kRows} * channels;
  const int shares = grad.ape_shares.rows / kRatio;
  for (int64_t i = thread / kAdders; i < ape_size; i += threads / kAdders) {
    float sum = 0;
#pragma unroll 16
    for (int share = thread % kAdders; share < shares; share += kAdders) {
      sum += grad.ape_shares.first[share * ape_size + i];
    }
    sum = across<kAdders>(sum, std::plus{});
    if (thread % kAdders == 0) grad.ape[i] = Ape(sum);
  }

  // Eight threads take a row, or half of one with overlap, and write a whole cache line at a time.
  using Chunk = uint4;
  for (int64_t run = thread / 8; run < in.kv.rows * kHalves; run += threads / 8) {
    const int64_t row = run / kHalves, half = run % kHalves;
    if (in.is_pooled(row, half)) continue;
    for (int i = thread % 8; i < channels * sizeof(Input) / sizeof(Chunk); i += 8) {
      reinterpret_cast<Chunk*>(grad.kv.row(row) + half * channels)[i] = {};
      reinterpret_cast<Chunk*>(grad.score.row(row) + half * channels)[i] = {};
    }
  }
}

Inputs inputs_of(const Tensor& kv, const Tensor& score, const Tensor& ape, const Tensor& table,
                 const Tensor& entries) {
  return {Matrix<const Input>(kv), Matrix<const Input>(score), Matrix<const Ape>(ape),
          as_table(table), entries.size(0)};
}

// As many blocks as the GPU holds at once, and at least one share.
Grid grid_for(const Stream& stream, const Tensor& entries, int threads_per_sm) {
  const int64_t slices = entries.size(1) / Tile::kChannels;
  const int64_t blocks = stream.multiprocessors() * (threads_per_sm / Tile::kThreads);
  const int64_t shares = std::max<int64_t>(1, std::min(blocks / slices, entries.size(0)));
  return {.blocks = dim3(slices, shares), .threads = Tile::kThreads, .starts_early = true};
}

void forward(Tensor kv, Tensor score, Tensor ape, Tensor table, Tensor entries) {
  const Stream stream(ape);
  Grid grid = grid_for(stream, entries, kForwardThreads);
  if constexpr (kFetchesAhead) {
    grid.shared_bytes = NextSpan::kSharedBytes;
  } else {
    const int64_t rows = std::max<int64_t>(1, entries.size(0));
    grid.blocks.y = std::min<int64_t>(rows, 65535);
    grid.blocks.z = ceil_div(rows, grid.blocks.y);
  }
  stream.launch(forward_kernel, grid, inputs_of(kv, score, ape, table, entries),
                Matrix<Output>(entries));
}

int64_t backward_shares(Tensor grad_entries) {
  return grid_for(Stream(grad_entries), grad_entries, kBackwardThreads).blocks.y;
}

void backward(Tensor grad_entries, Tensor kv, Tensor score, Tensor ape, Tensor table,
              Tensor grad_kv, Tensor grad_score, Tensor grad_ape, Tensor ape_shares) {
  const Stream stream(ape);
  const Inputs in = inputs_of(kv, score, ape, table, grad_entries);
  const Gradients grad{Matrix<Input>(grad_kv), Matrix<Input>(grad_score), data<Ape>(grad_ape),
                       Matrix<float>(ape_shares)};
  stream.launch(backward_kernel, grid_for(stream, grad_entries, kBackwardThreads), in,
                Matrix<const Output>(grad_entries), grad);
  const Grid finish{
      .blocks = 4 * stream.multiprocessors(), .threads = kFinishThreads, .starts_early = true};
  stream.launch(finish_kernel, finish, in, grad, static_cast<int>(grad_entries.size(1)));
}

}  // namespace
}  // namespace c128

C128_EXPORT(forward, c128::forward);
C128_EXPORT(backward_shares, c128::backward_shares);
C128_EXPORT(backward, c128::backward);

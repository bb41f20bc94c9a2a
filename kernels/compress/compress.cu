// The compressor, forward and backward. Built for RATIO, and the types INPUT, APE and OUTPUT.
//
// Block (slice, share) keeps its slice of ape in registers, and pools that slice for the entries
// share, share + shares, ... In the fp32 forward a share is one entry.
#include "pooling.cuh"
#include "staging.cuh"

namespace c128 {
namespace {

using Input = INPUT;
using Ape = APE;
using Output = OUTPUT;
constexpr int kRatio = RATIO;

using Tile = Tiling<Input, kRatio>;

// Threads on an SM. The backward holds a second group and the sums of grad_ape in its registers.
constexpr int kForwardThreads = Tile::kThreadsPerSm;
constexpr int kBackwardThreads = 256;

constexpr bool kFetchesAhead = Tile::kFetchesAhead;

constexpr int kNoGroup = -1;

template <class T>
using Matrix = SlicedMatrix<Tile, T>;

struct Inputs {
  Matrix<const Input> kv, score;
  Matrix<const Ape> ape;
  Table table;
  int64_t entry_rows;

  // The row of kv where an entry's group starts, or kNoGroup if the entry is padding.
  __device__ __forceinline__ int group_of(int64_t entry) const {
    if (entry >= entry_rows) return kNoGroup;
    const Sequence sequence =
        table[table.last_index([=](const Sequence& s) { return s.entry_row <= entry; })];
    const int64_t start = (entry - sequence.entry_row) * kRatio - sequence.position;
    const int64_t row = sequence.key_row + start;
    const bool closes_here = start > -kRatio && start + kRatio <= sequence.length;
    return closes_here && row >= 0 && row + kRatio <= kv.rows ? row : kNoGroup;
  }

  __device__ bool is_pooled(int64_t row) const {
    const auto first_row = [](const Sequence& s) -> int64_t {
      return s.key_row - s.position % kRatio;
    };
    const Sequence sequence =
        table[table.last_index([=](const Sequence& s) { return first_row(s) <= row; })];
    const int64_t groups = (int64_t{sequence.length} + sequence.position % kRatio) / kRatio;
    return row < first_row(sequence) + groups * kRatio;
  }

  // Starts R rows on their way to L2. The blocks of a share take whole rows in turn. It saves 6% of
  // the bf16 backward. The forward gains only from it for its first group.
  __device__ __forceinline__ void prefetch(int64_t first_row) const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x % 32 != 0) return;
    const unsigned row_bytes = gridDim.x * Tile::kChannels * sizeof(Input);
    const int warps = gridDim.x * (Tile::kThreads / 32);
#pragma unroll 1
    for (int j = blockIdx.x * (Tile::kThreads / 32) + threadIdx.x / 32; j < kRatio; j += warps) {
      if (first_row + j >= kv.rows) break;
      for (const Input* row : {kv.row(first_row + j), score.row(first_row + j)}) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "r"(row_bytes));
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

// The first rows of this block's groups, in turn. A warp looks up 32 at once, a lane each, which
// keeps the table's chain of dependent loads out of the main loop.
class GroupRows {
 public:
  __device__ __forceinline__ int next(const Inputs& in) {
    const int lane = step_ % 32;
    if (lane == 0) rows_ = in.group_of(blockIdx.y + int64_t{step_ + threadIdx.x % 32} * gridDim.y);
    ++step_;
    return __shfl_sync(kWholeWarp, rows_, lane);
  }

 private:
  int step_ = 0, rows_ = kNoGroup;
};

using ApeStrip = Strip<Tile, const Ape>;

// A thread's strips of one group.
struct Group {
  int row;
  Strip<Tile, const Input> kv, score;

  __device__ bool exists() const { return row != kNoGroup; }

  __device__ __forceinline__ void load(const Inputs& in, int first_row) {
    row = first_row;
    if (!exists()) return;
    score.stream(in.score.slice(row), in.score.stride);
    kv.stream(in.kv.slice(row), in.kv.stride);
  }

  __device__ __forceinline__ Floats values(int i) { return kv[i].floats(); }

  __device__ __forceinline__ Floats logits(int i, ApeStrip& ape) {
    Floats sum = score[i].floats();
    const Floats bias = ape[i].floats();
    for_channels([&](int c) { sum[c] += bias[c]; });
    return sum;
  }

  __device__ __forceinline__ void add_to(Pool<Tile>& pool, ApeStrip& ape) {
    pool.add_strip([&](int i) { return logits(i, ape); }, [&](int i) { return values(i); });
  }
};

// The group that a block pools next, on its way to shared memory.
class NextGroup {
 public:
  using Stage = StagedStrip<Tile, Input>;
  static constexpr int kSharedBytes = 2 * Stage::kBytes;

  __device__ __forceinline__ void fetch(const Inputs& in, int first_row) {
    row_ = first_row;
    if (row_ == kNoGroup) return;
    score_.fetch(in.score.slice(row_), in.score.stride);
    kv_.fetch(in.kv.slice(row_), in.kv.stride);
  }

  __device__ __forceinline__ Group take() {
    Group group{row_};
    Stage::wait();
    Tile::for_strip([&](int i) { group.kv[i] = kv_[i], group.score[i] = score_[i]; });
    __syncwarp();  // before a neighbour's next fetch
    return group;
  }

 private:
  int row_;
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
  const auto write = [&](int64_t entry, Group& group, Pool<Tile>& pool) {
    Output* out = entries.slice(entry);
    if (group.exists()) {
      group.add_to(pool, ape);
      pool.merge([&](int channel, Pooled pooled) { out[channel] = Output(pooled.value); });
    } else if (threadIdx.x < Tile::kChannels) {
      out[threadIdx.x] = Output(0.f);
    }
  };

  if constexpr (kFetchesAhead) {
    GroupRows rows;
    NextGroup next;
    next.fetch(in, rows.next(in));
    ape.load(in.ape.slice(0), in.ape.stride);
    int turn = 0;  // two pools save a barrier
    for (int64_t entry = blockIdx.y; entry < entries.rows; entry += gridDim.y) {
      Group group = next.take();
      next.fetch(in, rows.next(in));
      write(entry, group, pools[turn ^= group.exists()]);
    }
  } else if (const int64_t entry = int64_t{blockIdx.z} * gridDim.y + blockIdx.y;
             entry < entries.rows) {
    Group group;
    group.load(in, in.group_of(entry));
    ape.load(in.ape.slice(0), in.ape.stride);
    write(entry, group, pools[0]);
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
  Matrix<float> ape_shares;  // [shares * R, D]: each share's sum over its own groups
};

// Writes the gradients of the rows in groups. The softmax is computed again, which costs no memory
// traffic and is more exact than the rounded entries.
__global__ void __launch_bounds__(Tile::kThreads, kBackwardThreads / Tile::kThreads)
    backward_kernel(Inputs in, Matrix<const Output> grad_entries, Gradients grad) {
  __shared__ Pool<Tile> pool;
  __shared__ Pooled merged[Tile::kChannels];

  in.prefetch(int64_t{blockIdx.y} * kRatio);  // a guess, as the table may not be written yet
  await_earlier_kernels();
  admit_next_kernel();

  ApeStrip ape;
  ape.load(in.ape.slice(0), in.ape.stride);
  Strip<Tile, float> grad_ape;
  grad_ape.aim(grad.ape_shares.slice(int64_t{blockIdx.y} * kRatio), grad.ape_shares.stride);
  Tile::for_strip([&](int i) { grad_ape[i] = {}; });

  GroupRows rows;
  Group next;
  Packed<Output> next_grad;
  const auto load_next = [&](int64_t entry) {
    next.load(in, rows.next(in));
    if (!next.exists()) return;
    next_grad = reinterpret_cast<const Packed<Output>&>(grad_entries.slice(entry)[Tile::channel()]);
    in.prefetch(next.row + int64_t{gridDim.y} * kRatio);  // about where the group after it lies
  };

  load_next(blockIdx.y);
  for (int64_t entry = blockIdx.y; entry < grad_entries.rows; entry += gridDim.y) {
    Group group = next;
    const Packed<Output> grad_entry = next_grad;
    load_next(entry + gridDim.y);
    if (!group.exists()) continue;

    group.add_to(pool, ape);
    pool.merge([&](int channel, Pooled pooled) { merged[channel] = pooled; });
    __syncthreads();

    Pooled pooled[kWidth];
    Floats scale = grad_entry.floats();
    for_channels([&](int c) {
      pooled[c] = merged[Tile::channel() + c];
      scale[c] *= pooled[c].scale;
    });

    Strip<Tile, Input> grad_kv, grad_score;
    grad_kv.aim(grad.kv.slice(group.row), grad.kv.stride);
    grad_score.aim(grad.score.slice(group.row), grad.score.stride);
    Tile::for_strip([&](int i) {
      const Floats logits = group.logits(i, ape), values = group.values(i);
      Floats of_values, of_logits, sums = grad_ape[i].floats();
      for_channels([&](int c) {
        of_values[c] = softmax_term(logits[c], pooled[c].peak) * scale[c];
        of_logits[c] = of_values[c] * (values[c] - pooled[c].value);
        sums[c] += of_logits[c];
      });
      grad_kv.write(i, Packed<Input>::of(of_values));
      grad_score.write(i, Packed<Input>::of(of_logits));
      grad_ape[i] = Packed<float>::of(sums);
    });
  }
  grad_ape.store();
}

constexpr int kFinishThreads = 256;

// Zeroes the gradients of tails and padding, and adds up grad_ape's shares in order.
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(Inputs in, Gradients grad, int channels) {
  await_earlier_kernels();
  admit_next_kernel();

  const int64_t thread = int64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * kFinishThreads;

  const int64_t ape_size = int64_t{kRatio} * channels;
  const int shares = grad.ape_shares.rows / kRatio;
  for (int64_t i = thread; i < ape_size; i += threads) {
    float sum = 0;
#pragma unroll 16
    for (int share = 0; share < shares; ++share) sum += grad.ape_shares.first[share * ape_size + i];
    grad.ape[i] = Ape(sum);
  }

  // Eight threads take a row, and write a whole cache line at a time.
  using Chunk = uint4;
  for (int64_t row = thread / 8; row < in.kv.rows; row += threads / 8) {
    if (in.is_pooled(row)) continue;
    for (int i = thread % 8; i < channels * sizeof(Input) / sizeof(Chunk); i += 8) {
      reinterpret_cast<Chunk*>(grad.kv.row(row))[i] = {};
      reinterpret_cast<Chunk*>(grad.score.row(row))[i] = {};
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
    grid.shared_bytes = NextGroup::kSharedBytes;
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
  stream.launch(finish_kernel, finish, in, grad, static_cast<int>(ape.size(1)));
}

}  // namespace
}  // namespace c128

TVM_FFI_DLL_EXPORT_TYPED_FUNC(forward, c128::forward);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(backward_shares, c128::backward_shares);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(backward, c128::backward);

// The gradient of kv and of the entries, as matrix products with no atomics.
//
// The tiles are cut into runs, as in a split-K product. A block takes one run, 128 channels and up
// to 256 keys, and sums over the run's rows. The blocks of a run start together, so L2 serves the
// data that they share. A sequence's first run stores its sums in the total. Each later run stores
// a partial result, and `reduce` adds those in order.
#pragma once

#include "attention/shared/hopper/scratch.cuh"
#include "attention/shared/hopper/tile.cuh"

namespace c128::attention::grad_keys {

constexpr int kKeys = 64;
constexpr int kMostBlocks = 4;  // of keys, in one block's accumulators
constexpr int kConsumers = 2;   // warpgroups, a chunk of channels each
constexpr int kThreads = kConsumers * kWarpgroup + 32 * kMostBlocks;
constexpr int kStages = 4;

using Map = RowMap<64, 1>;
constexpr int kStageBytes = (kConsumers + kMostBlocks) * Map::kBytes;

struct Sums {
  float* total;  // [M + E, D]: kv's rows, then the entries'. It starts as zeros.
  int key_rows;  // M
  float*
      partials;  // [run][partial_rows][D]: the window's keys, then from `window_rows` the entries
  int window_rows, partial_rows;
  Keys* partial_keys;  // [run]: the keys that each partial holds

  __device__ float* in_total(bool of_entries, int row) const {
    return total + int64_t((of_entries ? key_rows : 0) + row) * kChannels;
  }

  __device__ float* in_partial(int run, bool of_entries, int key) const {
    return partials +
           (int64_t(run) * partial_rows + (of_entries ? window_rows : 0) + key) * kChannels;
  }
};

struct Arguments {
  Map right[kTerms];  // q and grad_out
  Map factors;
  Tiles tiles;
  int run_tiles;
  Scratch scratch;
  Sums sums;
};

struct Shared {
  Stages<kStages, kStageBytes> stages;
  decltype(stages)::Ring ring;

  __device__ uint32_t box(uint32_t step, int number) { return stages[step] + number * Map::kBytes; }
};

// One sequence's tiles within the run, and this block's share of their keys. Sequences never share
// a product: the zero weights between them would not stop a NaN.
struct Segment {
  int begin, end;
  bool continues;  // whether the sequence began in an earlier run
  Keys keys;
  int first_block, blocks;
};

__device__ inline int this_run() { return blockIdx.z; }

__device__ inline Segment segment_at(const Arguments& a, int begin, int run_end) {
  const Tile first = a.tiles.all[begin];
  if (first.rows == 0) return {begin, begin + 1};
  const int end = min(begin + first.tiles_left, run_end);
  Keys keys = a.tiles.all[end - 1].keys;
  keys.window_count += keys.window_row - first.keys.window_row;
  keys.window_row = first.keys.window_row;
  if constexpr (kListed) keys.entry_count = 0;  // `grad_listed` adds those
  // Equal shares keep the blocks of a run in step.
  const int blocks = keys.blocks<kKeys>(), shares = ceil_div(blocks, kMostBlocks);
  const int from = min(int(blockIdx.y), shares) * blocks / shares;
  const int to = min(int(blockIdx.y) + 1, shares) * blocks / shares;
  return {begin, end, first.tiles_before > 0, keys, from, to - from};
}

template <class Visit>
__device__ void for_each_segment(const Arguments& a, Visit visit) {
  const int run_begin = a.tiles.begin + this_run() * a.run_tiles;
  const int run_end = min(run_begin + a.run_tiles, a.tiles.end);
  for (int begin = run_begin; begin < run_end;) {
    const Segment segment = segment_at(a, begin, run_end);
    if (begin == run_begin && blockIdx.x + blockIdx.y + threadIdx.x == 0) {
      a.sums.partial_keys[this_run()] = segment.continues ? segment.keys : Keys{};
    }
    if (segment.blocks > 0) visit(segment);
    begin = segment.end;
  }
}

// One warp could not issue a step's six loads in time. So each loads one block of factors, and the
// last two, which more often have none, a chunk of channels as well.
__device__ inline void load(const Arguments& a, Shared& shared, int producer) {
  const int consumer = kMostBlocks - 1 - producer, chunk = blockIdx.x * kConsumers + consumer;
  uint32_t step = 0;
  for_each_segment(a, [&](const Segment& segment) {
    const bool has_block = producer < segment.blocks, has_chunk = consumer < kConsumers;
    const KeyBlock block = segment.keys.block<kKeys>(segment.first_block + producer);
    Tile next = a.tiles.all[segment.begin];
    for (int index = segment.begin; index < segment.end; ++index) {
      const Tile tile = next;
      next = a.tiles.all[min(index + 1, segment.end - 1)];
      const int kept = index - a.tiles.begin;
      // Where the block starts among the tile's own keys, which may be before the first.
      const int first = segment.keys.row(block) - tile.keys.first_row(block.of_entries);
      const int count = tile.keys.count(block.of_entries);
#pragma unroll
      for (int term = 0; term < kTerms; ++term, ++step) {
        Barrier& done = shared.ring.expect(step, (has_block + has_chunk) * Map::kBytes);
        if (has_chunk) {
          a.scratch.load_right(shared.box(step, consumer), done, a.right[term], tile, kept, term,
                               chunk);
        }
        if (has_block) {
          a.factors.load(shared.box(step, kConsumers + producer), done,
                         a.scratch.factor_line(kept, term, block.of_entries) + first, -first,
                         count - first);
        }
      }
    }
  });
}

// The product is transposed, channels by keys, since only its width is free to vary.
template <int kBlocks>
__device__ void sum_segment(const Arguments& a, Shared& shared, const Segment& segment,
                            int consumer, uint32_t& step) {
  float sum[kBlocks * kKeys / 2] = {};
  pin(sum);
  const int steps = (segment.end - segment.begin) * kTerms;
  for (int i = 0; i < steps; ++i, ++step) {
    const AcrossSum channels(shared.box(step, consumer), 0);
    const AlongSum factors(shared.box(step, kConsumers), 0);
    shared.ring.wait_full(step);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < kTileRows / 16; ++k) {
      wgmma<Element, kBlocks * kKeys>(sum, channels, factors, k, true);
    }
    wgmma_commit();
    wgmma_wait<1>();
    shared.ring.empty(step - 1).arrive(1, i > 0);
  }
  wgmma_wait(sum);
  shared.ring.empty(step - 1).arrive();

#pragma unroll
  for (int number = 0; number < kBlocks; ++number) {
    const KeyBlock block = segment.keys.block<kKeys>(segment.first_block + number);
    float* target = segment.continues ? a.sums.in_partial(this_run(), block.of_entries, block.first)
                                      : a.sums.in_total(block.of_entries, segment.keys.row(block));
    target +=
        first_column() * kChannels + (blockIdx.x * kConsumers + consumer) * kChunk + tile_row(0);
    const int count = block.count - first_column();
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (column(i) < count) {
        target[column(i) * kChannels + 8 * row_half(i)] = sum[number * kKeys / 2 + i];
      }
    }
  }
}

// The grid is (channel slices, shares of the keys, runs).
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Arguments a) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.ring.init(kMostBlocks, 4 * kConsumers);
  fence_async();
  __syncthreads();

  const int warp = warp_in_block(), consumer = warp / 4;
  if (consumer == kConsumers) return load(a, shared, warp % 4);
  uint32_t step = 0;
  for_each_segment(a, [&](const Segment& segment) {
    switch (segment.blocks) {
      case 1:
        return sum_segment<1>(a, shared, segment, consumer, step);
      case 2:
        return sum_segment<2>(a, shared, segment, consumer, step);
      case 3:
        return sum_segment<3>(a, shared, segment, consumer, step);
      default:
        return sum_segment<4>(a, shared, segment, consumer, step);
    }
  });
}

constexpr int kReduceWarps = 8;
constexpr int kPieces = kChannels / 128;  // of a row, at four channels a thread

// A warp adds kCount pieces of a key's rows to the total. The partials that hold a key are
// consecutive, and the warp of the first adds them all.
template <int kCount>
__device__ void reduce_key(const Sums& sums, bool of_entries, int key, int first_piece) {
  const int first_run = blockIdx.y, thread = threadIdx.x % 32,
            row = sums.partial_keys[first_run].first_row(of_entries) + key;
  const auto key_in = [&](int run) {  // or -1
    if (run < 0 || run >= gridDim.y) return -1;
    const Keys keys = sums.partial_keys[run];
    return row - keys.first_row(of_entries) < keys.count(of_entries)
               ? row - keys.first_row(of_entries)
               : -1;
  };
  if (key_in(first_run) < 0 || key_in(first_run - 1) >= 0) return;

  const int offset = 32 * first_piece + thread;
  float4* total = reinterpret_cast<float4*>(sums.in_total(of_entries, row)) + offset;
  float4 sum[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum[i] = total[32 * i];
  for (int run = first_run, found = 32; found == 32; run += 32) {
    const int own_key = key_in(run + thread);
    found = __popc(__ballot_sync(kWholeWarp, own_key >= 0));
    constexpr int kBatch = 8 / kCount;  // of partials whose loads are in flight together
    for (int first = 0; first < found; first += kBatch) {
      float4 parts[kBatch][kCount] = {};
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const float* partial = sums.in_partial(run + first + j, of_entries,
                                               __shfl_sync(kWholeWarp, own_key, first + j));
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (first + j < found) {
            parts[j][i] = __ldcs(reinterpret_cast<const float4*>(partial) + offset + 32 * i);
          }
        }
      }
#pragma unroll
      for (const auto& part : parts) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          sum[i].x += part[i].x, sum[i].y += part[i].y, sum[i].z += part[i].z,
              sum[i].w += part[i].w;
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) total[32 * i] = sum[i];
}

// The grid is (warps' worth of a partial, runs). A window key is in about three partials, and takes
// one warp. An entry is in all that follow it, and takes a warp for each piece.
__global__ void __launch_bounds__(32 * kReduceWarps) reduce(const Sums sums) {
  const int warp = blockIdx.x * kReduceWarps + threadIdx.x / 32,
            past_window = warp - sums.window_rows;
  if (past_window < 0) {
    reduce_key<kPieces>(sums, false, warp, 0);
  } else {
    reduce_key<1>(sums, true, past_window / kPieces, past_window % kPieces);
  }
}

}  // namespace c128::attention::grad_keys

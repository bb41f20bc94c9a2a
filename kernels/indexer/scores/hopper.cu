// The scores of listed entries on Hopper, and their gradients. A block serves one token.
#include "common/sm90/scatter_add.cuh"
#include "indexer/shared/listed.cuh"

namespace c128::indexer {
namespace {

using Keys = ListedKeys<2>;  // more stages would leave room for fewer blocks

struct Inputs {
  ChunkMap q;
  Lists lists;
  const float* weights;  // [N, heads]
  int heads;

  static Inputs from(const Tensor& q, const Record& r) {
    return {map_of<ChunkMap>(q), Lists::from(r, "keys"), r.data<const float>("weights"),
            int(q.size(1))};
  }
};

namespace forward {

struct Shared {
  Heads heads;
  Keys::Room keys;
  Barrier loaded;
};

__global__ void __launch_bounds__(kWarpgroup)
    kernel(const __grid_constant__ Inputs in, float* scores) {
  Shared& shared = shared_memory<Shared>();
  const int token = blockIdx.x, row = token * in.heads;
  shared.heads.load(in.q, row, in.heads, shared.loaded);
  const PerHead weights(in.weights + row, in.heads);
  Keys keys(in.lists, token, shared.keys);
  shared.loaded.wait(0);
  keys.evaluate(scores + int64_t(token) * in.lists.slots, shared.heads, in.heads,
                [&](const float* dots, int h) { return row_sum(partial_score(dots, weights, h)); });
}

void run(Tensor q, Record::Fields fields) {
  const Record r{fields};
  const Stream stream(q);
  const Inputs inputs = Inputs::from(q, r);
  stream.launch(check, {1, kWarpgroup}, inputs.lists.batch);
  stream.launch(kernel, {unsigned(q.size(0)), kWarpgroup, sizeof(Shared)}, inputs,
                r.data<float>("scores"));
}

}  // namespace forward

// A dot's gradient is a score's times a weight. Each product takes one of the two, and its result
// is scaled by the other, since theirs would underflow in fp16.
namespace backward {

constexpr int kPassTokens = 1 << 20;  // within what `scatter_add.cuh` adds exactly

struct Gradients {
  ChunkMap q;
  const float* scores;  // [N, slots]
  float* weights;       // [N, heads]
  scatter::Sums keys;
};

struct Shared {
  Heads heads;
  Keys::Room keys;
  // Both are [key][head], and 0 where relu is flat.
  uint8_t by_grad[kTileChunkBytes], by_weight[kTileChunkBytes];
  float of_weights[kWarpgroup / 32][kHeads];
  Barrier loaded;
};

// Adds the threads' parts of each head's sum, in a fixed order.
__device__ void store_sums(float* sums, int heads, const PerHead& parts, Shared& shared) {
#pragma unroll
  for (int i = 0; i < kDots; ++i) {
    if (row_half(i) == 1) continue;
    float sum = parts[i];
#pragma unroll
    for (int bit = 4; bit < 32; bit *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, bit);
    if (lane() < 4) shared.of_weights[warp_in_group()][first_column() + column(i)] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= heads) return;
  float sum = 0;
  for (const auto& of_warp : shared.of_weights) sum += of_warp[threadIdx.x];
  sums[threadIdx.x] = sum;
}

// Scales each head's row, and stores it by way of the room that the heads had.
__device__ void store_heads(const ChunkMap& target, int row, int heads, const float* values,
                            const float (&factors)[2], const Heads& room) {
#pragma unroll
  for (int number = 0; number < kChunks; ++number) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < Chunk::kPairs; ++i) {
      const float* pair = values + 2 * (number * Chunk::kPairs + i);
      chunk[i] = pack(pair[0] * factors[i % 2], pair[1] * factors[i % 2]);
    }
    chunk.store(room.chunk(number));
  }
  fence_async();
  __syncthreads();
  if (warp_in_block() != 0) return;
  for (int i = 0; i < kChunks; ++i) target.store(room.chunk(i), row, heads, i);
}

__global__ void __launch_bounds__(kWarpgroup)
    kernel(const __grid_constant__ Inputs in, const __grid_constant__ Gradients grad, int start) {
  Shared& shared = shared_memory<Shared>();
  const int token = start + blockIdx.x, row = token * in.heads;
  shared.heads.load(in.q, row, in.heads, shared.loaded);
  const PerHead weights(in.weights + row, in.heads);
  Keys keys(in.lists, token, shared.keys);
  float row_weights[2];  // zero for padding, whose weights may be NaN
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    row_weights[h] = keys.blocks() && tile_row(h) < in.heads ? in.weights[row + tile_row(h)] : 0;
  }
  shared.loaded.wait(0);

  const uint32_t by_grad = shared_address(shared.by_grad);
  const uint32_t by_weight = shared_address(shared.by_weight);
  const float* of_scores = grad.scores + int64_t(token) * in.lists.slots;
  float of_heads[kChannels / 2] = {};
  PerHead of_weights;
  for (int block = 0; block < keys.blocks(); ++block) {
    float of_score[2], dots[kDots];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      of_score[h] = of_scores[min(block * kBlockKeys + tile_row(h), in.lists.slots - 1)];
    }
    keys.multiply(dots, shared.heads, block);
    clear_spare_heads(dots, in.heads);

    const bool is_seen[] = {keys.is_seen(0), keys.is_seen(1)};
    const auto if_active = [&](int i, float value) {
      return is_seen[row_half(i)] && !(dots[i] <= 0) ? value : 0;  // which lets a NaN through
    };
    Chunk grads, factors;
#pragma unroll
    for (int i = 0; i < kDots; i += 2) {
      const float own = of_score[row_half(i)];
      grads[i / 2] = pack(if_active(i, own), if_active(i + 1, own));
      factors[i / 2] = pack(if_active(i, weights[i]), if_active(i + 1, weights[i + 1]));
      of_weights[i] += if_active(i, own * dots[i]);
      of_weights[i + 1] += if_active(i + 1, own * dots[i + 1]);
    }
    grads.store(by_grad), factors.store(by_weight);
    fence_async();
    __syncthreads();  // the heads' gradient sums over every warp's keys

    float of_keys[kChannels / 2];
    wgmma_begin(of_keys, of_heads);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      wgmma<Element, kChannels>(of_keys, AlongSum(by_weight, 0),
                                AcrossSum(shared.heads.chunk(0), kTileChunkBytes), k, k > 0);
      wgmma<Element, kChannels>(of_heads, AcrossSum(by_grad, kTileChunkBytes),
                                AcrossSum(shared.keys[block], kTileChunkBytes), k, true);
    }
    wgmma_commit();
    wgmma_wait(of_keys, of_heads);
    __syncthreads();

#pragma unroll
    for (int i = 0; i < kChannels / 2; ++i) of_keys[i] *= of_score[row_half(i)];
    const bool is_full = __all_sync(kWholeWarp, keys.row() >= 0);
    scatter::with_mode(grad.keys, keys.row(), is_full, [&](auto add) {
#pragma unroll
      for (int first = 0; first < kChannels; first += scatter::kWidth)
        add(of_keys + first / 2, first);
    });
  }
  store_heads(grad.q, row, in.heads, of_heads, row_weights, shared.heads);
  store_sums(grad.weights + row, in.heads, of_weights, shared);
  wait_for_stores();
}

void run(Tensor q, Record::Fields fields) {
  const Record r{fields};
  const Stream stream(q);
  const Inputs inputs = Inputs::from(q, r);
  Gradients grad{map_of<ChunkMap>(r.tensor("grad_q")), r.data<const float>("grad_scores"),
                 r.data<float>("grad_weights"), scatter::Sums::from(r)};
  stream.launch(check, {1, kWarpgroup}, inputs.lists.batch);
  for (int start = 0; start < q.size(0); start += kPassTokens) {
    const Grid grid{std::min<int>(kPassTokens, q.size(0) - start), kWarpgroup, sizeof(Shared)};
    scatter::run(stream, grad.keys, inputs.lists.batch.entry_rows,
                 [&] { stream.launch(kernel, grid, inputs, grad, start); });
  }
}

}  // namespace backward
}  // namespace
}  // namespace c128::indexer

C128_EXPORT(forward, c128::indexer::forward::run);
C128_EXPORT(backward, c128::indexer::backward::run);

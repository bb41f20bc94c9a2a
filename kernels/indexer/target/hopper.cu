// The indexer's target on Hopper. Block (token, part) serves 64 of a token's heads.
#include <cfloat>

#include "common/sm90/logit.cuh"
#include "common/sm90/rope.cuh"
#include "indexer/shared/listed.cuh"

namespace c128::indexer {
namespace {

// All the stages that leave room for two blocks at 512 channels, and at 576, where they are half as
// wide.
using Entries = ListedKeys<kChannels == 576 ? 5 : 3>;

struct Arguments {
  ChunkMap q;
  Lists lists;
  int heads;
  const float* lse;  // [N, heads]
  Rope rope;
  Norm norm;
  float scale;
  float* target;  // [parts, N, slots]
};

struct Shared {
  Heads heads;
  Entries::Room entries;
  float factors[kHeads];  // from a dot to a logit
  Barrier loaded;
};
static_assert(sizeof(Shared) <= 113 * 1024, "two blocks must fit on an SM");

// Rotates the heads where they lie, and finds their factors.
__device__ void prepare(Shared& shared, const Arguments& a, int token) {
  const TokenAngles of_token = a.rope.of(token);
  float2 angles[kChunk / 8];
#pragma unroll
  for (int j = 0; j < kChunk / 8; ++j) angles[j] = of_token[j];
  shared.loaded.wait(0);

  Chunk chunk;
  float squares[2] = {};
#pragma unroll
  for (int number = 0; number < kChunks; ++number) {
    chunk = Chunk::load(shared.heads.chunk(number));
    chunk.add_squares(squares);
  }
#pragma unroll
  for (int i = 0; i < Chunk::kPairs; ++i) {
    const float2 rotated = rotate_pair(unpack(chunk[i]), angles[i / 2]);
    chunk[i] = pack(rotated.x, rotated.y);
  }
  chunk.store(shared.heads.chunk(kChunks - 1));
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float norm = a.norm.factor(row_sum(squares[h]));
    if (lane() % 4 == 0) shared.factors[tile_row(h)] = a.norm.enabled ? a.scale * norm : a.scale;
  }
  fence_async();
  __syncthreads();
}

__global__ void __launch_bounds__(kWarpgroup) kernel(const __grid_constant__ Arguments a) {
  Shared& shared = shared_memory<Shared>();
  const int token = blockIdx.x, first_head = blockIdx.y * kHeads;
  const int row = token * a.heads + first_head, heads = min(kHeads, a.heads - first_head);
  shared.heads.load(a.q, row, heads, shared.loaded);
  const PerHead lse(a.lse + row, heads, INFINITY);
  Entries entries(a.lists, token, shared.entries);
  prepare(shared, a, token);
  const PerHead factors(shared.factors, heads);

  float* target = a.target + (int64_t(blockIdx.y) * gridDim.x + token) * a.lists.slots;
  entries.evaluate(target, shared.heads, heads, [&](const float* dots, int h) {
    const auto log_weight = [&](int i) { return logit(dots[i], factors[i], lse[i]); };
    float peak = -FLT_MAX, total = 0;
#pragma unroll
    for (int i = 0; i < kDots; ++i) {
      if (row_half(i) == h) peak = fmaxf(peak, log_weight(i));
    }
    peak = row_max(peak);
#pragma unroll
    for (int i = 0; i < kDots; ++i) {
      if (row_half(i) == h) total += fast_exp2((log_weight(i) - peak) * kLog2e);
    }
    return peak + __logf(row_sum(total));
  });
}

void run(Tensor q, Record::Fields fields) {
  const Record r{fields};
  const Stream stream(q);
  const Tensor target = r.tensor("target");
  const Arguments a{.q = map_of<ChunkMap>(q),
                    .lists = Lists::from(r, "entries"),
                    .heads = int(q.size(1)),
                    .lse = r.data<const float>("lse"),
                    .rope = Rope::from(r),
                    .norm = Norm::from(r),
                    .scale = r.number<float>("scale"),
                    .target = data<float>(target)};
  stream.launch(check, {1, kWarpgroup}, a.lists.batch);
  stream.launch(kernel, {dim3(q.size(0), target.size(0)), kWarpgroup, sizeof(Shared)}, a);
}

}  // namespace
}  // namespace c128::indexer

C128_EXPORT(forward, c128::indexer::run);

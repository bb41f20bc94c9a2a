// The gradient of listed entries. Any tile may list any entry, so each adds its part with atomics.
//
// Their order is not fixed, and rounding would show it. For the same bits on every run, one launch
// finds each entry's largest part, and a second rounds the parts to 2^-30 of that and adds them in
// fp64. Those sums are exact, as a pass has under 2^22 parts. `settle` moves them to the total.
#pragma once

#include "attention/shared/hopper/fragment.cuh"
#include "attention/compressed/hopper/scratch.cuh"

namespace c128::attention::grad_listed {

constexpr int kKeys = 64;
constexpr int kWidth = std::min(kChannels, 2 * kChunk);  // a block's channels

using Map = RowMap<64, 1>;
using Rows = float[kKeys][kWidth + 8];  // the padding spreads a warp's stores over the banks

struct Sums {
  float* total;   // [E, D]
  double* exact;  // [E, D], zeros between passes; null unless the order must not matter
  float* peaks;   // [E], likewise
};

struct Arguments {
  Map right[kTerms];  // q and grad_out
  Map factors;
  Tiles tiles;
  Geometry geometry;
  Scratch scratch;
  Sums sums;
};

struct Shared {
  Stages<1, kTerms * 2 * Map::kBytes> right;
  Stages<2, kTerms * Map::kBytes> factors;
  alignas(16) Rows rows;
  decltype(right)::Ring right_ring;
  decltype(factors)::Ring factor_ring;
};

// A warp's 16 keys by the block's channels. Lanes 0 to 15 hold their rows of the entries, or -1.
struct Part {
  float values[kWidth / 2];
  int row;

  __device__ static int64_t start_of(int row) {
    return int64_t(row) * kChannels + blockIdx.x % (kChannels / kWidth) * kWidth;
  }

  // Calls visit(row, channel, value) for this thread's elements.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int own = __shfl_sync(kWholeWarp, row, 8 * h + lane() / 4);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        if (row_half(i) == h && own >= 0) visit(own, first_column() + column(i), values[i]);
      }
    }
  }
};

struct Add {
  __device__ static void apply(const Sums& sums, Rows& rows, const Part& part) {
    wait_for_stores();
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 2) {
      float* pair = &rows[tile_row(row_half(i))][first_column() + column(i)];
      *reinterpret_cast<float2*>(pair) = {part.values[i], part.values[i + 1]};
    }
    fence_async();
    if (part.row >= 0) {
      add_floats(sums.total + part.start_of(part.row),
                 shared_address(rows[16 * warp_in_group() + lane()]), kWidth);
    }
  }
};

struct FindPeaks {
  __device__ static void apply(const Sums& sums, Rows&, const Part& part) {
    float peaks[2] = {};
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const float size = isnan(part.values[i]) ? INFINITY : fabsf(part.values[i]);
      peaks[row_half(i)] = fmaxf(peaks[row_half(i)], size);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int own = __shfl_sync(kWholeWarp, part.row, 8 * h + lane() / 4);
      const int bits = __float_as_int(row_max(peaks[h]));
      if (own >= 0 && lane() % 4 == 0) atomicMax(reinterpret_cast<int*>(sums.peaks + own), bits);
    }
  }
};

struct AddExactly {
  __device__ static void apply(const Sums& sums, Rows&, const Part& part) {
    part.for_each([&](int row, int channel, float value) {
      const float power = __int_as_float(__float_as_int(__ldg(sums.peaks + row)) & 0x7f800000);
      const double coarse = power * (1.5 * (1 << 22));  // whose last bit is the step
      atomicAdd(sums.exact + part.start_of(row) + channel, (value + coarse) - coarse);
    });
  }
};

// A block for each tile and kWidth channels. Its first warp also issues the loads.
template <class Action>
__global__ void __launch_bounds__(kWarpgroup) kernel(const __grid_constant__ Arguments a) {
  constexpr int kSlices = kChannels / kWidth;
  const int kept = blockIdx.x / kSlices, first_chunk = blockIdx.x % kSlices * 2;
  const Tile tile = a.tiles.all[a.tiles.begin + kept];
  const int blocks = ceil_div(tile.keys.entry_count, kKeys);
  if (blocks == 0) return;

  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.right_ring.init(1, 1), shared.factor_ring.init(1, 4);
  fence_async();
  __syncthreads();

  const bool loads = warp_in_block() == 0;
  const auto right = [&](int term) { return shared.right[0] + term * 2 * Map::kBytes; };
  const auto factor = [&](int step, int term) { return shared.factors[step] + term * Map::kBytes; };
  const auto load_factors = [&](int step) {
    Barrier& done = shared.factor_ring.expect(step);
    for (int term = 0; term < kTerms; ++term) {
      const int line = a.scratch.factor_line(kept, term, true) + step * kKeys;
      a.factors.load<Use::kShared>(factor(step, term), done, line, 0,
                                   tile.keys.entry_count - step * kKeys);
    }
  };
  if (loads) {
    Barrier& done = shared.right_ring.expect(0);
    for (int term = 0; term < kTerms; ++term) {
      for (int i = 0; i < 2; ++i) {
        a.scratch.load_right(right(term) + i * Map::kBytes, done, a.right[term], tile, kept, term,
                             first_chunk + i);
      }
    }
    load_factors(0);
  }

  for (int step = 0; step < blocks; ++step) {
    if (loads && step + 1 < blocks) load_factors(step + 1);
    const int place = step * kKeys + 16 * warp_in_group() + lane();
    const int entry = lane() < 16 ? tile.listed(place, a.geometry) : -1;
    Part part{};
    shared.right_ring.wait_full(0);
    shared.factor_ring.wait_full(step);
    wgmma_begin(part.values);
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
#pragma unroll
      for (int k = 0; k < kTileRows / 16; ++k) {
        wgmma<Element, kWidth>(part.values, AlongSum(factor(step, term), 0),
                               AcrossSum(right(term), Map::kBytes), k, true);
      }
    }
    wgmma_commit();
    wgmma_wait(part.values);
    shared.factor_ring.empty(step).arrive();
    part.row = tile.listed_row(place, entry, a.geometry);
    Action::apply(a.sums, shared.rows, part);
  }
  wait_for_stores();
}

// A block for each entry.
__global__ void __launch_bounds__(kChannels) settle(const Sums sums) {
  const int64_t index = int64_t(blockIdx.x) * kChannels + threadIdx.x;
  if (!__syncthreads_or(sums.peaks[blockIdx.x] != 0)) return;
  sums.total[index] += sums.exact[index];
  sums.exact[index] = 0, sums.peaks[blockIdx.x] = 0;
}

}  // namespace c128::attention::grad_listed

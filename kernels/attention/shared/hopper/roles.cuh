// The warp-specialized block of the forward, of decoding and of `grad_q`. One runs on each SM until
// no tile is left.
//
//   scheduler       a warp that fetches the block's tiles ahead of the others
//   producer        a warp that streams a tile's q and then its key blocks through one ring; the
//                   spare warps join it where keys must be gathered
//   QK warpgroup    holds q in registers, and turns a block of keys into softmax weights
//   PV warpgroups   two, which each add weights · keys into half of the result's channels
//
// `grad_q` adds a warp that stores the factors of the keys' gradient.
//
// The result's accumulators fill half of the SM's registers, so there is room for one tile only.
// The roles overlap tiles instead: QK starts the next tile while PV writes this one.
#pragma once

#include "attention/shared/hopper/accumulator.cuh"
#include "attention/shared/hopper/scheduler.cuh"
#include "attention/shared/hopper/softmax.cuh"

namespace c128::attention {

constexpr int kThreads = 4 * kWarpgroup;
constexpr int kQkWarps = 4;
constexpr int kRingBytes = 192 * 1024;  // what the weights and q's last chunks leave free

// `Pass` has the roles as methods, and the `Shared` memory and `Arguments` that they work on.
template <class Pass>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(const __grid_constant__ typename Pass::Arguments a) {
  auto& shared = shared_memory<typename Pass::Shared>();
  if (threadIdx.x == 0) shared.init();
  if constexpr (requires { &Pass::begin; }) Pass::begin(a);
  fence_async();
  __syncthreads();

  // The budgets add up to the SM's registers. A PV warpgroup's wgmma needs 154.
  Pass pass{a, a.params, shared};
  const int warp = warp_in_block();
  if (warp < kPvWarps) {
    grow_registers<160>();
    shared.scheduler.for_each(
        [&](const auto& tile, uint32_t step) { pass.run_pv(tile, step, Accumulator(warp)); });
  } else if (warp < kPvWarps + kQkWarps) {
    grow_registers<168>();
    const WeightWriter writer;
    shared.scheduler.for_each(
        [&](const auto& tile, uint32_t step) { pass.run_qk(tile, step, writer); });
    wait_for_stores();
  } else {
    shrink_registers<24>();
    const int role = warp - kPvWarps - kQkWarps, producer = Pass::kProducers > 1 ? role : 0;
    if (role < Pass::kProducers) {
      shared.scheduler.for_each(
          [&](const auto& tile, uint32_t step) { pass.load(tile, step, producer); });
    } else if (role == Pass::kProducers) {
      pass.schedule();
    } else if (role == Pass::kProducers + 1) {
      if constexpr (requires { &Pass::store_factors; }) {
        shared.scheduler.for_each([&](const Tile& tile, uint32_t) { pass.store_factors(tile); });
      }
    }
  }
}

}  // namespace c128::attention

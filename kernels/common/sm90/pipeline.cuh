// Warp roles, and the barriers through which they hand shared memory to each other.
#pragma once

#include <algorithm>
#include <cstdint>

namespace c128::sm90 {

constexpr int kWarpgroup = 128;

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The thread's index, read again at each use. Otherwise the compiler hoists every address that
// derives from it out of the main loops, and spills them.
__device__ inline uint32_t thread_in_block() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ inline int lane() { return thread_in_block() % 32; }

// Tells the compiler that a warp agrees on a value, which keeps what follows in uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(~0u, value, 0); }

__device__ inline int warp_in_block() { return uniform(threadIdx.x / 32); }

__device__ inline bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <int kCount>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Synchronizes a group of threads. Each group of a block needs a number of its own, from 1 on.
template <int kThreads, int kNumber = 1>
__device__ void sync_group() {
  asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "n"(kThreads) : "memory");
}

// The same, and returns whether `holds` in all of them.
template <int kThreads, int kNumber = 1>
__device__ bool all_in_group(bool holds) {
  int all;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.and.pred p, %2, %3, p; selp.b32 %0, 1, 0, p; }"
      : "=r"(all)
      : "r"(int(holds)), "n"(kNumber), "n"(kThreads));
  return all;
}

// Orders this warp's ordinary accesses to shared memory before the tensor cores' and the TMA's.
__device__ inline void fence_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
}

class Barrier {
 public:
  __device__ uint32_t address() const { return shared_address(&state_); }

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  // Arrives once for the whole warp. It has no branch, so it may stand between wgmmas.
  __device__ void arrive(int count = 1, bool enabled = true) {
    asm volatile(
        "{ .reg .pred one, go; elect.sync _|one, 0xffffffff; setp.ne.and.b32 go, %2, 0, one;\n"
        "@go mbarrier.arrive.shared::cta.b64 _, [%0], %1; }" ::"r"(address()),
        "r"(count), "r"(int(enabled))
        : "memory");
  }

  // The phase also waits for so many bytes from the TMA. A whole warp calls this before it arrives.
  __device__ void expect(int bytes) {
    if (!elect_one()) return;
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once for the whole warp, when the `copy_async`s that it has started are done.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
    __syncwarp();
    arrive();
  }

  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred p;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
        "@!p bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// Where a step falls in a ring: its buffer, and the phase of that buffer's barriers.
template <int kStages>
struct Place {
  __device__ Place(uint32_t step) : stage(step % kStages), phase(step / kStages & 1) {}
  __device__ Place(uint32_t stage, uint32_t phase) : stage(stage), phase(phase) {}

  uint32_t stage, phase;
};

// The barriers of a queue of buffers. Writers and readers each count the steps that they have
// taken.
template <int kStages, int kBytes>
struct Ring {
  using Step = Place<kStages>;

  __device__ void init(int writers, int readers) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(writers);
      empty_[stage].init(readers);
    }
  }

  __device__ Barrier& full(Step step) { return full_[step.stage]; }
  __device__ Barrier& empty(Step step) { return empty_[step.stage]; }
  __device__ void wait_full(Step step) { full(step).wait(step.phase); }
  __device__ void wait_empty(Step step) { empty(step).wait(step.phase ^ 1); }

  // Waits for the step's buffer, and returns the barrier that its TMA loads must report to.
  __device__ Barrier& expect(Step step, int bytes = kBytes) {
    wait_empty(step);
    if (elect_one()) full(step).arrive_expecting(bytes);
    return full(step);
  }

  // For a step that one of several writers fills by TMA, in load(barrier). The others take part
  // too, or they would lose count of the phases.
  template <class Load>
  __device__ void feed(Step step, int writer, Load load, int bytes = kBytes) {
    if (writer == 0) return load(expect(step, bytes));
    wait_empty(step);
    full(step).arrive();
  }

 private:
  Barrier full_[kStages], empty_[kStages];
};

// A ring's buffers. They are kept apart from its barriers, so that each stays aligned.
template <int kStages, int kBytes>
struct Stages {
  using Ring = sm90::Ring<kStages, kBytes>;

  __device__ uint32_t operator[](Place<kStages> step) const {
    return shared_address(bytes) + step.stage * kBytes;
  }

  uint8_t bytes[kStages * kBytes];
};

// The block's dynamic shared memory, aligned as the 128-byte swizzle needs.
template <class Layout>
__device__ Layout& shared_memory() {
  static_assert(sizeof(Layout) <= 227 * 1024);
  extern __shared__ __align__(1024) uint8_t bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}

}  // namespace c128::sm90

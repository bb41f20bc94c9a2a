// What every CUDA kernel shares: tensors and launches on the host, numbers and the batch's table on
// the device. A source exports a host function with C128_EXPORT(name, function).
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cassert>
#include <cstdint>
#include <string>
#include <type_traits>

#if C128_PACKAGED
#include "common/binding/package.cuh"
#else
#include "common/binding/python.cuh"
#endif

// Stops the kernel and prints the message, as an index out of range does in PyTorch.
#define C128_DEVICE_ASSERT(condition, message)                                       \
  do {                                                                               \
    if (!(condition)) __assert_fail("c128: " message, __FILE__, __LINE__, __func__); \
  } while (0)

namespace c128 {

// ---- Numbers ----

template <class A, class B>
__host__ __device__ constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

constexpr float kLog2e = 1.4426950408889634f;
constexpr unsigned kWholeWarp = 0xffffffffu;

// 2^x in one instruction, good to 2 ulp. Results under 2^-126 are zero.
__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// ---- The batch's table ----

// One row of the table, int32 [B, 5]. Its three row columns never descend.
struct Sequence {
  int32_t query_row;  // the row of its first query token
  int32_t length;     // how many query tokens it has
  int32_t position;   // of its first query token, within the sequence
  int32_t key_row;    // the row of that token's own key
  int32_t entry_row;  // the row of its entry 0
};

struct Table {
  const Sequence* rows;
  int32_t size;

  // The index of the last sequence that passes `test`, or -1. Those that pass must come first.
  // Empty sequences share their rows with the next one, so the last to start by a row is its owner.
  template <class Test>
  __device__ __forceinline__ int last_index(Test test) const {
    int low = -1, high = size - 1;
    while (low < high) {
      const int middle = high - (high - low) / 2;
      if (test(rows[middle])) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // An empty sequence for -1.
  __device__ __forceinline__ Sequence operator[](int index) const {
    return index < 0 ? Sequence{} : rows[index];
  }
};

// ---- Tensors ----

template <class T>
constexpr DLDataType dtype_of() {
  using Element = std::remove_const_t<T>;
  constexpr uint8_t code = std::is_same_v<Element, __nv_bfloat16> ? kDLBfloat
                           : !std::is_integral_v<Element>         ? kDLFloat
                           : std::is_signed_v<Element>            ? kDLInt
                                                                  : kDLUInt;
  return {code, 8 * sizeof(Element), 1};
}

template <class T>
T* data(const Tensor& tensor) {
  constexpr DLDataType expected = dtype_of<T>();
  C128_CHECK(tensor.dtype().code == expected.code && tensor.dtype().bits == expected.bits,
             TypeError, "a tensor's dtype is not the one that the kernel was built for");
  return reinterpret_cast<T*>(static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset());
}

// Null for None.
template <class T>
T* data(const OptionalTensor& tensor) {
  return tensor.has_value() ? data<T>(tensor.value()) : nullptr;
}

// A launcher's arguments by name, with `has`, `number` and `tensor`.
struct Record : NamedArguments {
  // Null for None.
  template <class T>
  T* data(const char* name) const {
    return has(name) ? c128::data<T>(tensor(name)) : nullptr;
  }

  int size(const char* name, int dim, int if_none) const {
    return has(name) ? tensor(name).size(dim) : if_none;
  }
};

inline Table as_table(const Tensor& table) {
  C128_CHECK(table.ndim() == 2 && table.size(1) * sizeof(int32_t) == sizeof(Sequence) &&
                 (table.numel() == 0 || table.is_contiguous()),
             ValueError, "the table must be a contiguous [B, 5] tensor");
  return {reinterpret_cast<const Sequence*>(data<const int32_t>(table)),
          static_cast<int32_t>(table.size(0))};
}

// ---- Launches ----

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  // On Hopper the kernel may start while the one before it drains. It must then call
  // await_earlier_kernels() before it touches global memory.
  bool starts_early = false;
};

__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Brings a sector into L1. A miss later would queue behind the bulk loads for microseconds.
__device__ inline void prefetch_to_l1(const void* address) {
  // A prefetch instruction stops at L2, and a load whose value is unused is dropped.
  asm volatile(
      "{ .reg .b32 x; .reg .pred p; ld.global.ca.b32 x, [%0]; setp.eq.b32 p, x, -1; @p "
      "nanosleep.u32 0; }" ::"l"(address));
}

// Starts a cache line on its way to L2, which is safe before await_earlier_kernels() too.
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The same for a multiple of 16 bytes, on Hopper.
__device__ __forceinline__ void prefetch_bytes(const void* first, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#endif
}

// Lets a following kernel that starts early take its place on the SMs. It still awaits our end.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// PyTorch's current stream on a tensor's device, which is the current device while this lives.
class Stream {
 public:
  explicit Stream(const Tensor& tensor)
      : device_(tensor.device().device_id), stream_(callers_stream(device_)) {
    check(cudaGetDevice(&previous_device_));
    if (previous_device_ != device_) check(cudaSetDevice(device_));
  }

  Stream(const Stream&) = delete;

  ~Stream() {
    if (previous_device_ != device_) cudaSetDevice(previous_device_);
  }

  cudaStream_t handle() const { return stream_; }

  int multiprocessors() const { return attribute(cudaDevAttrMultiProcessorCount); }

  void clear(int* counter) const { check(cudaMemsetAsync(counter, 0, sizeof(int), stream_)); }

  // Throws if the launch is refused. A grid of no blocks is no work.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), const Grid& grid,
              const Arguments&... arguments) const {
    if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
    if (grid.shared_bytes > 0) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 grid.shared_bytes));
    }
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const bool is_early = grid.starts_early && attribute(cudaDevAttrComputeCapabilityMajor) >= 9;
    const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes,
                                    stream_,     &early,       is_early ? 1u : 0u};
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  static void check(cudaError_t status) {
    C128_CHECK(status == cudaSuccess, RuntimeError,
               std::string("CUDA error: ") + cudaGetErrorString(status));
  }

  int attribute(cudaDeviceAttr which) const {
    int value;
    check(cudaDeviceGetAttribute(&value, which, device_));
    return value;
  }

  int device_;
  int previous_device_;
  cudaStream_t stream_;
};

}  // namespace c128

// The smallest library. If it builds and the driver takes it, the others are expected to work too.
#include <cuda_runtime.h>

#include <exception>
#include <string>

#if C128_IS_HOPPER
#include "common/sm90/tma.cuh"
#endif

namespace {

constexpr int kChannels = 128;
__device__ __align__(128) short row[kChannels];

std::string try_current_device() {
  void* address;
  if (const cudaError_t status = cudaGetSymbolAddress(&address, row)) {  // this loads the code
    return cudaGetErrorString(status);
  }
#if C128_IS_HOPPER
  try {
    c128::sm90::RowMap<64, 2>(address, 1, kChannels, kChannels);  // its strides are unusual
  } catch (const std::exception& error) {
    return error.what();
  }
#endif
  return "";
}

}  // namespace

// Null if it works.
extern "C" __attribute__((visibility("default"))) const char* why_refused(int device) {
  thread_local std::string reason;
  int previous = device;
  cudaGetDevice(&previous);
  cudaSetDevice(device);
  reason = try_current_device();
  cudaSetDevice(previous);
  if (reason.empty()) return nullptr;
  cudaGetLastError();  // PyTorch would take it for its own
  return reason.c_str();
}

// Binds a library to Python, through tvm-ffi. `package.cuh` defines the same names without it.
#pragma once

#include <cuda_runtime.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#define C128_EXPORT(name, function) TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, function)
#define C128_CHECK(condition, kind, message) TVM_FFI_CHECK(condition, kind) << (message)

namespace c128 {

using Tensor = tvm::ffi::TensorView;
using OptionalTensor = tvm::ffi::Optional<Tensor>;

// A launcher's arguments by name, which Python passes as a dict. Its tensors outlive the launch.
struct NamedArguments {
  using Fields = tvm::ffi::Map<tvm::ffi::String, tvm::ffi::Any>;

  bool has(const char* name) const { return fields.at(name) != nullptr; }

  template <class T = int>
  T number(const char* name) const {
    return fields.at(name).cast<T>();
  }

  Tensor tensor(const char* name) const {
    const auto owner = fields.at(name).cast<tvm::ffi::Tensor>();
    return Tensor(owner);
  }

  Fields fields;
};

inline cudaStream_t callers_stream(int device) {
  return static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device));
}

}  // namespace c128

// Binds a library to the model of an AOTInductor package, which calls it with plain structs. It
// defines the names that `python.cuh` does, and the library then needs only the CUDA runtime.
#pragma once

#include <cuda_runtime.h>
#include <dlpack/dlpack.h>

#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "common/binding/value.h"

#define C128_EXPORT(name, function)                                                            \
  extern "C" __attribute__((visibility("default"))) const char* c128_##name(                   \
      void* stream, const c128::Value* arguments, int count) {                                 \
    return c128::binding::call(function, static_cast<cudaStream_t>(stream), arguments, count); \
  }

#define C128_CHECK(condition, kind, message)             \
  do {                                                   \
    if (!(condition)) throw std::runtime_error(message); \
  } while (0)

namespace c128 {

// The part of tvm-ffi's TensorView that the kernels use.
class Tensor {
 public:
  explicit Tensor(const TensorValue& value) : value_(value) {}

  void* data_ptr() const { return value_.data; }
  uint64_t byte_offset() const { return 0; }
  DLDataType dtype() const { return {value_.code, value_.bits, 1}; }
  DLDevice device() const { return {kDLCUDA, value_.device}; }
  int ndim() const { return value_.dims; }
  int64_t size(int dim) const { return value_.sizes[dim < 0 ? dim + ndim() : dim]; }
  int64_t stride(int dim) const { return value_.strides[dim < 0 ? dim + ndim() : dim]; }

  int64_t numel() const {
    int64_t count = 1;
    for (int dim = 0; dim < ndim(); ++dim) count *= size(dim);
    return count;
  }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int dim = ndim() - 1; dim >= 0; expected *= size(dim--)) {
      if (size(dim) != 1 && stride(dim) != expected) return false;
    }
    return true;
  }

 private:
  TensorValue value_;
};

using OptionalTensor = std::optional<Tensor>;

namespace binding {

struct Fields {
  const Value& at(const char* name) const {
    for (int i = 0; i < count; ++i) {
      if (std::strcmp(first[i].name, name) == 0) return first[i].value;
    }
    throw std::runtime_error(std::string("the record has no field ") + name);
  }

  const Field* first;
  int64_t count;
};

template <class T>
T cast(const Value& value) {
  if constexpr (std::is_same_v<T, OptionalTensor>) {
    return value.kind == Value::kNone ? T() : T(cast<Tensor>(value));
  } else if constexpr (std::is_same_v<T, Tensor>) {
    C128_CHECK(value.kind == Value::kTensor, TypeError, "an argument is not a tensor");
    return Tensor(value.tensor);
  } else if constexpr (std::is_same_v<T, Fields>) {
    C128_CHECK(value.kind == Value::kRecord, TypeError, "an argument is not a record");
    return {value.fields, value.integer};
  } else {
    if (std::is_floating_point_v<T> && value.kind == Value::kReal) return T(value.real);
    C128_CHECK(value.kind == Value::kInteger, TypeError, "an argument is not an integer");
    return T(value.integer);
  }
}

inline thread_local cudaStream_t stream_of_call;

template <class Result, class... Parameters>
const char* call(Result (*function)(Parameters...), cudaStream_t stream, const Value* arguments,
                 int count) {
  thread_local std::string message;
  try {
    C128_CHECK(count == sizeof...(Parameters), TypeError, "the count of arguments is wrong");
    stream_of_call = stream;
    [&]<size_t... kAt>(std::index_sequence<kAt...>) {
      function(cast<Parameters>(arguments[kAt])...);
    }(std::index_sequence_for<Parameters...>());
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace binding

struct NamedArguments {
  using Fields = binding::Fields;

  bool has(const char* name) const { return fields.at(name).kind != Value::kNone; }

  template <class T = int>
  T number(const char* name) const {
    return binding::cast<T>(fields.at(name));
  }

  Tensor tensor(const char* name) const { return binding::cast<Tensor>(fields.at(name)); }

  Fields fields;
};

inline cudaStream_t callers_stream(int device) { return binding::stream_of_call; }

}  // namespace c128

// What a package's model needs to call our kernels. This is pasted into the model's source, after
// `value.h`. The kernels' files lie beside the model's library, wherever that was unpacked.
#include <dlfcn.h>

#include <initializer_list>
#include <stdexcept>
#include <string>

namespace c128 {
namespace {

[[noreturn]] void fail(const std::string& message) { throw std::runtime_error("c128: " + message); }

std::string beside_model(const char* file) {
  Dl_info found;
  if (!dladdr(reinterpret_cast<void*>(&fail), &found)) fail("the model's own file was not found");
  const std::string model = found.dli_fname;
  return model.substr(0, model.rfind('/') + 1) + file;
}

// The library stays open, since a kernel may outlive the model that launched it.
template <class T>
T symbol_of(const std::string& library, const char* name) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* symbol = handle ? dlsym(handle, name) : nullptr;
  if (!symbol) fail(dlerror());
  return reinterpret_cast<T>(symbol);
}

void* address(AtenTensorHandle x) {
  void* data;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(x, &data));
  return data;
}

// ---- CUDA libraries ----

Value integer(int64_t number) { return {Value::kInteger, number}; }

Value real(double number) { return {Value::kReal, 0, number}; }

Value tensor(AtenTensorHandle x, uint8_t code, uint8_t bits) {
  int64_t *sizes, *strides, dims;
  int32_t device;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(x, &sizes));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(x, &strides));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(x, &dims));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(x, &device));
  return {Value::kTensor, 0, 0, {address(x), sizes, strides, dims, device, code, bits}};
}

// The list lasts until the end of the statement that holds it.
Value record(std::initializer_list<Field> fields) {
  return {Value::kRecord, int64_t(fields.size()), 0, {}, fields.begin()};
}

class CudaFunction {
 public:
  CudaFunction(const char* file, const char* name)
      : function_(symbol_of<Function>(beside_model(file), name)) {}

  void operator()(void* stream, std::initializer_list<Value> arguments) const {
    if (const char* error = function_(stream, arguments.begin(), arguments.size())) fail(error);
  }

 private:
  Function function_;
};

// ---- Triton kernels ----

// A function of the CUDA driver. Looking it up spares the model a header and a library to link.
template <class... Parameters>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name)
      : name_(name), function_(symbol_of<int (*)(Parameters...)>(kDriver, name)) {}

  void operator()(Parameters... arguments) const {
    if (const int status = function_(arguments...)) {
      const char* text = nullptr;
      symbol_of<int (*)(int, const char**)>(kDriver, "cuGetErrorString")(status, &text);
      fail(std::string(name_) + " failed: " + (text ? text : std::to_string(status)));
    }
  }

 private:
  static constexpr const char* kDriver = "libcuda.so.1";

  const char* name_;
  int (*function_)(Parameters...);
};

int32_t narrowed(int64_t number) {
  if (number != int32_t(number)) fail(std::to_string(number) + " is too large for a kernel's size");
  return number;
}

class TritonKernel {
 public:
  TritonKernel(const char* file, const char* name, unsigned threads, unsigned shared_bytes)
      : threads_(threads), shared_bytes_(shared_bytes) {
    constexpr int kMaxDynamicSharedBytes = 8;  // of CUfunction_attribute
    void* module;
    DriverFunction<void**, const char*>{"cuModuleLoad"}(&module, beside_model(file).c_str());
    DriverFunction<void**, void*, const char*>{"cuModuleGetFunction"}(&kernel_, module, name);
    DriverFunction<void*, int, int>{"cuFuncSetAttribute"}(kernel_, kMaxDynamicSharedBytes,
                                                          shared_bytes);
  }

  // Triton gives each kernel two more pointers, to scratch memory that ours do not use.
  template <class... Arguments>
  void operator()(void* stream, int64_t x, int64_t y, int64_t z, Arguments... arguments) const {
    if (x == 0 || y == 0 || z == 0) return;
    void* scratch = nullptr;
    void* parameters[] = {&arguments..., &scratch, &scratch};
    launch_(kernel_, narrowed(x), narrowed(y), narrowed(z), threads_, 1, 1, shared_bytes_, stream,
            parameters, nullptr);
  }

 private:
  using U = unsigned;

  DriverFunction<void*, U, U, U, U, U, U, U, void*, void**, void**> launch_{"cuLaunchKernel"};
  void* kernel_;
  unsigned threads_, shared_bytes_;
};

}  // namespace
}  // namespace c128

// How a package's model passes arguments to a library of kernels. Both sides include this.
#include <cstdint>

namespace c128 {

struct TensorValue {
  void* data;
  const int64_t* sizes;
  const int64_t* strides;
  int64_t dims;
  int32_t device;
  uint8_t code, bits;  // its dtype, as in DLPack
};

struct Field;

// It owns nothing, and lasts for one call.
struct Value {
  enum Kind { kNone, kInteger, kReal, kTensor, kRecord };

  Kind kind = kNone;
  int64_t integer = 0;  // of a record, how many fields it has
  double real = 0;
  TensorValue tensor{};
  const Field* fields = nullptr;
};

struct Field {
  const char* name;
  Value value;
};

// An exported function. It returns null, or the message of its error.
using Function = const char* (*)(void* stream, const Value* arguments, int count);

}  // namespace c128

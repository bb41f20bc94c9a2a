// What the code that `cuda.py` generates calls.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>

// The kernels are built with fast math, which replaces the usual names with approximations.
extern "C" {
__device__ float __nv_sinf(float);
__device__ float __nv_cosf(float);
__device__ float __nv_logf(float);
__device__ float __nv_tanhf(float);
__device__ float __nv_powf(float, float);
}

namespace mods {

__device__ __forceinline__ uint32_t bits(int32_t x) { return x; }
__device__ __forceinline__ uint64_t bits(int64_t x) { return x; }

// Unlike fminf and fmaxf, these keep a NaN.
__device__ __forceinline__ float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// One instruction, with a relative error of 2^-11.
__device__ __forceinline__ float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class Stored, class Offset>
__device__ __forceinline__ Stored load(int64_t address, Offset offset) {
  return __ldg(reinterpret_cast<const Stored*>(address) + bits(offset));
}

struct Term {
  int64_t offset;
  float sloped;
};

template <int kTerms>
struct Results {
  float logit, keep, weight, sloped;
  Term terms[kTerms + 1];
};

enum Summation { add, largest, fixed_point };  // see `captured.py`

// A learned tensor's gradient. A thread's next pair often reads the same element, as with a slope
// for each head or T5's distant buckets, so the thread sums each such run in a register.
template <Summation kSummation>
struct Total {
  int64_t sums, integer_sums;
  float unit;

  __device__ __forceinline__ void add(int64_t& offset, float& sum, Term term, float factor) const {
    const float value = term.sloped * factor;
    if (value != 0 && term.offset != offset) {
      flush(offset, sum);
      offset = term.offset;
    }
    sum += value;
  }

  __device__ __forceinline__ void flush(int64_t offset, float& sum) const {
    float* element = reinterpret_cast<float*>(sums) + offset;
    if (sum == 0) return;
    if constexpr (kSummation == mods::add) {
      atomicAdd(element, sum);
    } else if constexpr (kSummation == largest) {
      atomicMax(reinterpret_cast<int*>(element), __float_as_int(sum) & INT32_MAX);
    } else {
      atomicAdd(reinterpret_cast<unsigned long long*>(integer_sums) + offset,
                __float2ll_rn(sum / *element * unit));
    }
    sum = 0;
  }
};

}  // namespace mods

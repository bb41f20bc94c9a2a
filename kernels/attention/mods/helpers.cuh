// What the code that `cuda.py` generates calls. A kernel has up to 128 unrolled copies of a mod, so
// nothing here branches: CUDA's own division and sine do, and then take minutes to compile.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>

// The kernels are built with fast math, which replaces the usual names with approximations.
extern "C" {
__device__ float __nv_logf(float);
__device__ float __nv_tanhf(float);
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

// A Newton step corrects the last bits of an approximate result, unless that is 0 or infinite.
__device__ __forceinline__ float corrected(float x, float residual, float factor) {
  const float result = fmaf(residual, factor, x);
  return result == result ? result : x;
}

__device__ __forceinline__ float exact_div(float a, float b) {
  const float inverse = 1 / b, x = a * inverse;
  return corrected(x, fmaf(-b, x, a), inverse);
}

__device__ __forceinline__ float exact_sqrt(float a) {
  const float x = sqrtf(a);
  return corrected(x, fmaf(-x, x, a), 0.5f / x);
}

__device__ __forceinline__ float fmod(float a, float b) {
  const float rest = fmaf(-truncf(exact_div(a, b)), b, a);
  return rest * a < 0 ? rest + copysignf(b, a) : rest;  // the quotient was rounded up
}

// The GPU's sine is accurate only from -pi to pi. The two constants add up to 2 pi.
__device__ __forceinline__ float reduced(float angle) {
  const float turns = rintf(angle * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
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
    const bool is_new_run = value != 0 && term.offset != offset;
    flush(offset, is_new_run ? sum : 0);
    offset = is_new_run ? term.offset : offset;
    sum = is_new_run ? value : sum + value;
  }

  __device__ __forceinline__ void flush(int64_t offset, float sum) const {
    float* element = reinterpret_cast<float*>(sums) + offset;
#define C128_UNLESS_ZERO(type, address, ...)                                                      \
  asm volatile("{.reg .pred p; setp.neu.f32 p, %0, 0f00000000; @p red.global." type " [%1], %2;}" \
               :                                                                                  \
               : "f"(sum), "l"(address), __VA_ARGS__)
    if constexpr (kSummation == mods::add) {
      C128_UNLESS_ZERO("add.f32", element, "f"(sum));
    } else if constexpr (kSummation == largest) {
      C128_UNLESS_ZERO("max.s32", element, "r"(__float_as_int(sum) & INT32_MAX));
    } else {
      C128_UNLESS_ZERO("add.u64", integer_sums + 8 * offset,
                       "l"(__float2ll_rn(sum / __ldg(element) * unit)));
    }
#undef C128_UNLESS_ZERO
  }
};

}  // namespace mods

// Exports the kernels that SGLang compiles at run time, from the sources of its installed package.
#include <deepseek_v4/c128_v2.cuh>
#include <deepseek_v4/c4_v2.cuh>
#include <deepseek_v4/c_plan.cuh>
#include <deepseek_v4/main_norm_rope.cuh>
#include <deepseek_v4/rope.cuh>

namespace sglang {

constexpr bool kStartsEarly = true;  // programmatic dependent launch, as SGLang runs on Hopper

template <class T>
using Compressor = FlashCompress128Kernel<512, T, T, T, kStartsEarly>;
template <class T>
using OverlapCompressor = FlashCompress4Kernel<512, T, T, T, kStartsEarly>;
using QueryNormAndRope = FusedQNormRopeKernel<bf16_t, 512, 64, true, kStartsEarly>;

TVM_FFI_DLL_EXPORT_TYPED_FUNC(prefill_128_bfloat16, Compressor<bf16_t>::run_prefill);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(prefill_128_float32, Compressor<fp32_t>::run_prefill);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(decode_128_bfloat16, Compressor<bf16_t>::run_decode);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(decode_128_float32, Compressor<fp32_t>::run_decode);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(prefill_4_bfloat16, OverlapCompressor<bf16_t>::run_prefill);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(prefill_4_float32, OverlapCompressor<fp32_t>::run_prefill);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(decode_4_bfloat16, OverlapCompressor<bf16_t>::run_decode);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(decode_4_float32, OverlapCompressor<fp32_t>::run_decode);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan_prefill, plan_compress_prefill);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan_decode, plan_compress_decode);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(query_norm_and_rope, QueryNormAndRope::forward);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rope, FusedQKRopeKernel<kStartsEarly>::forward);

}  // namespace sglang

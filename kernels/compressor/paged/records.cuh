// The plans' records, byte for byte. `records.py` describes them.
#pragma once

#include "common/cuda.cuh"

namespace c128 {

constexpr uint32_t kSkipped = 0xffffffffu;

// What to pool into one row of the output.
struct Group {
  bool exists;
  uint32_t seq_len;    // at the group's end
  int32_t ragged_id;   // the input row that ends it
  int32_t buffer_len;  // how many of the span's first rows are in the buffer
  int32_t read_page_0, read_page_1;
  bool must_have_new_rows;  // as a prefill's has, since a new token closes it
};

struct alignas(16) CompressRecord {
  uint32_t seq_len;
  uint16_t ragged_id, buffer_len;
  int32_t read_page_0, read_page_1;

  template <int kRatio, int kSpan>
  __device__ Group group() const {
    return {seq_len != kSkipped, seq_len, ragged_id, buffer_len, read_page_0, read_page_1, true};
  }
};

struct alignas(16) DecodeRecord {
  uint32_t seq_len;
  int32_t write_loc, read_page_0, read_page_1;

  // Once the record's row is stored, the group lies wholly in the buffer.
  template <int kRatio, int kSpan>
  __device__ Group group() const {
    const bool closes = write_loc >= 0 && write_loc % kRatio == kRatio - 1;
    return {closes, seq_len, 0, kSpan, read_page_0, read_page_1, false};
  }

  template <int kRatio>
  __device__ __forceinline__ void check_ratio() const {
    const bool is_token = write_loc >= 0 && seq_len > 0;
    C128_DEVICE_ASSERT(!is_token || (seq_len - 1) % kRatio == write_loc % kRatio,
                       "a plan was made for another ratio");
  }

  bool operator==(const DecodeRecord&) const = default;
};

struct alignas(8) WriteRecord {
  uint32_t ragged_id;
  int32_t write_loc;
};

template <class Record>
struct Plan {
  const Record* records;
  int32_t size;

  explicit Plan(const Tensor& plan)
      : records(reinterpret_cast<const Record*>(data<const uint8_t>(plan))), size(plan.size(0)) {}

  // In one load: nvcc would fetch each field where it is first used, one wait after another.
  __device__ __forceinline__ Record operator[](int index) const {
    return __builtin_bit_cast(Record, __ldca(reinterpret_cast<const Words*>(records + index)));
  }

  // Before await_earlier_kernels() this may be anything. It leaves no stale copy in L1.
  __device__ __forceinline__ Record guess(int index) const {
    return __builtin_bit_cast(Record, __ldcg(reinterpret_cast<const Words*>(records + index)));
  }

 private:
  using Words = std::conditional_t<sizeof(Record) == 16, uint4, uint2>;
};

}  // namespace c128

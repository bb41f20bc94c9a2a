// What the indexer's kernels share: which entries a token sees, and its heads as an operand.
//
// Each kernel multiplies 64 keys by a token's kHeads heads, padded with zeros if it has fewer. With
// the keys as rows and the heads as columns, a sum over the heads stays within four threads.
#pragma once

#include "common/sm90/fragment.cuh"

namespace c128::indexer {

using namespace sm90;

constexpr int kHeads = C128_HEADS, kBlockKeys = 64;
constexpr int kDots = kBlockKeys * kHeads / kWarpgroup;  // of a thread

using ChunkMap = RowMap<64, 1>;
using HeadMap = RowMap<kHeads, 1>;

// `count` rows of the entries, from `first`.
struct Visible {
  int first, count;
};

struct Batch {
  Table table;
  int ratio, entry_rows;

  // The entries that a token sees. They are cut off at `entry_rows`, so even a batch that fails
  // `check` reads nothing outside the tensor.
  __device__ Visible visible(const Sequence& s, int token) const {
    const int index = token - s.query_row;
    const int count = index < s.length ? (s.position + index + 1) / ratio : 0;
    return {s.entry_row, max(0, min(count, entry_rows - s.entry_row))};
  }

  __device__ Sequence owner(int token) const {
    return table[table.last_index([&](const Sequence& s) { return s.query_row <= token; })];
  }

  __device__ Visible visible(int token) const { return visible(owner(token), token); }

  // Asserts that the entries have enough rows. A whole block calls it.
  __device__ void check() const {
    for (int index = threadIdx.x; index < table.size; index += blockDim.x) {
      const Sequence s = table[index];
      C128_DEVICE_ASSERT(s.entry_row + (int64_t(s.position) + s.length) / ratio <= entry_rows,
                         "the entries have too few rows for this batch");
    }
  }
};

// A number for each head that a thread meets, indexed as its dots are.
class PerHead {
 public:
  PerHead() = default;

  __device__ PerHead(const float* numbers, int heads, float otherwise = 0) {
#pragma unroll
    for (int i = 0; i < kDots; ++i) {
      const int head = first_column() + column(i);
      if (row_half(i) == 0) (*this)[i] = head < heads ? numbers[head] : otherwise;
    }
  }

  __device__ float& operator[](int i) { return values_[i / 4 * 2 + i % 2]; }
  __device__ float operator[](int i) const { return values_[i / 4 * 2 + i % 2]; }

 private:
  float values_[kDots / 2] = {};
};

// Zeroes the dots of the padding heads, since a head of zeros times an infinite key is NaN.
__device__ inline void clear_spare_heads(float* dots, int heads) {
  if (heads >= kHeads) return;
  const int end = heads - first_column();
#pragma unroll
  for (int i = 0; i < kDots; ++i) dots[i] = column(i) < end ? dots[i] : 0;
}

// Unlike fmaxf, this keeps a NaN.
__device__ inline float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// This thread's part of the score of its key h.
__device__ inline float partial_score(const float* dots, const PerHead& weights, int h) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kDots; ++i) {
    if (row_half(i) == h) sum += weights[i] * relu(dots[i]);
  }
  return sum;
}

}  // namespace c128::indexer

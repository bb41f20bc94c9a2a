// The query norm and RoPE, applied in registers.
//
// The norm is one factor per row, so it scales the logits and q itself stays as it is. The rotary
// channels all lie in the last chunk.
#pragma once

#include "attention/shared/hopper/params.cuh"

namespace c128::attention {

// A thread's angles. They are loaded before the wait for q, which hides their latency.
class Angles {
 public:
  __device__ Angles(const Rope& rope, const Tile& tile, const Geometry& geometry) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const TokenAngles angles = rope.of(tile.token(tile_row(h), geometry));
#pragma unroll
      for (int j = 0; j < kChunk / 8; ++j) of_pair_[2 * j + h] = angles[j];
    }
  }

  __device__ Chunk rotate(Chunk chunk) const {
#pragma unroll
    for (int i = 0; i < Chunk::kPairs; ++i) {
      const float2 rotated = rotate_pair(unpack(chunk[i]), of_pair_[i]);
      chunk[i] = pack(rotated.x, rotated.y);
    }
    return chunk;
  }

 private:
  float2 of_pair_[kChunk / 4];
};

// A tile's rows in shared memory, as two halves of their channels that need not be adjacent.
struct TileRows {
  __device__ uint32_t chunk(int number) const {
    const uint32_t half = number < kChunks / 2 ? halves[0] : halves[1];  // no indexed registers
    return half + number % (kChunks / 2) * kTileChunkBytes;
  }

  uint32_t halves[2];
};

// The last chunk of the warp's rows of q, from global memory.
__device__ inline Chunk read_last_chunk(const Element* q_rows, const Tile& tile) {
  Chunk chunk;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int64_t row = tile.row + min(tile_row(h), tile.rows - 1);
    const Element* first = q_rows + (row + 1) * kKeyChannels - kChunk + first_column();
#pragma unroll
    for (int j = 0; j < kChunk / 8; ++j) {
      chunk[2 * j + h] = __ldg(reinterpret_cast<const uint32_t*>(first + 8 * j));
    }
  }
  return chunk;
}

// The left operand of the logits. Holding it in registers halves the shared memory traffic, and
// frees its slot for the next load at once. The last chunks do not fit, and stay in shared memory.
class Query {
 public:
  // With a tail the blocks of keys are shorter, and so their dots leave more registers.
  static constexpr int kInRegisters = std::min(kChunks - 1, kHasTail ? 7 : 6);
  static constexpr int kInShared = kChunks - kInRegisters;
  using SharedChunks = uint8_t[kInShared + kHasTail][kTileChunkBytes];

  __device__ Query(const TileRows& source, const Angles& angles, SharedChunks& shared_q)
      : shared_(shared_address(shared_q)) {
    Chunk passing[kInShared];
#pragma unroll
    for (int i = 0; i < kInShared; ++i) passing[i] = Chunk::load(source.chunk(kInRegisters + i));
#pragma unroll
    for (int i = 0; i < kInShared; ++i) {
      add_squares(passing[i]);
      (i < kInShared - 1 || !kWindowed ? passing[i] : angles.rotate(passing[i]))
          .store(shared_ + i * kTileChunkBytes);
    }
    pin(squares_);  // or ptxas sums after the next loads, and runs out of registers
#pragma unroll
    for (int i = 0; i < kInRegisters; ++i) registers_[i] = Chunk::load(source.chunk(i));
    fence_async();  // no barrier is needed: a warp's wgmma reads only the warp's own rows
  }

  __device__ void set_tail(const Chunk& tail) const {
    tail.store(shared_ + kInShared * kTileChunkBytes);
    fence_async();
  }

  __device__ uint32_t rotated_chunk() const { return shared_ + (kInShared - 1) * kTileChunkBytes; }

  // The norm's factor of each row. It takes some 400 cycles, so call it once, while a product runs.
  __device__ float2 factors(const Params& p, float2 gain = {1, 1}) {
    if (!p.normalizes()) return {1, 1};
#pragma unroll
    for (Chunk& chunk : registers_) add_squares(chunk);
    const auto of_row = [&](int h) {
      return p.norm.factor(row_sum(squares_[h] + squares_[2 + h]), h ? gain.y : gain.x);
    };
    return {of_row(0), of_row(1)};
  }

  // Step k of dots = q · keysᵀ.
  template <int kCount>
  __device__ void dot(float (&dots)[kCount], AlongSum keys, int k) const {
    if (k < 4 * kInRegisters) {
      wgmma<Element, 2 * kCount>(dots, registers_[k / 4].steps[k % 4], keys, k, k > 0);
    } else {
      wgmma<Element, 2 * kCount>(dots, AlongSum(shared_, kTileChunkBytes),
                                 keys.after_chunks(kInRegisters), k - 4 * kInRegisters, true);
    }
  }

 private:
  __device__ void add_squares(const Chunk& chunk) {
#pragma unroll
    for (int i = 0; i < Chunk::kPairs; ++i) {
      uint32_t pair = chunk[i];
      asm volatile("" : "+r"(pair));  // or all the unpacking is hoisted out of the caller's loop
      const float2 x = unpack(pair);
      squares_[i % 2] += x.x * x.x, squares_[2 + i % 2] += x.y * x.y;
    }
  }

  Chunk registers_[kInRegisters];
  float squares_[4] = {};
  uint32_t shared_;
};

}  // namespace c128::attention

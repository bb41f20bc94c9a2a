// Gathers keys from rows that lie anywhere into a slot. Hopper's TMA cannot, so threads copy them.
#pragma once

#include "attention/shared/hopper/mask.cuh"

namespace c128::attention {

// An empty slot of the ring, its mask, and the barrier that says when it is full.
struct Destination {
  uint32_t lines;
  KeyMask& key_mask;
  Barrier& done;
};

struct Matrix {
  static Matrix of(const Tensor& rows) {
    return {data<const Element>(rows), uint32_t(rows.stride(0) * sizeof(Element))};
  }

  const Element* first;
  uint32_t row_bytes;
};

// The producers take a block's groups of 8 keys in turn, and each lane finds the row of one key.
template <int kKeys, int kProducers>
class Gather {
 public:
  __device__ explicit Gather(int producer) : producer_(producer) {}

  // The key whose row this lane holds, which is kKeys or more for a spare lane.
  __device__ int key() const {
    const unsigned thread = lane();
    return (thread / 8 * kProducers + producer_) * 8 + thread % 8;
  }

  // Starts the copy of a block. `row` is that of this lane's key, or -1 for none.
  template <int kWidth, int kBatch = 1>
  __device__ void copy(const Matrix& matrix, int row, const Destination& to) const {
    const char* first = reinterpret_cast<const char*>(matrix.first) + unsigned(lane()) % 8 * 16;
    asm volatile("" : "+l"(first));  // or its two terms are added again for each row
    for_pieces<kWidth, kBatch>(row, to.lines, [&](uint32_t target, int own) {
      const char* source = first + uint64_t(unsigned(own)) * matrix.row_bytes;
#pragma unroll
      for (int chunk = 0; chunk < kKeyChunks; ++chunk) {
        copy_async(target + chunk * kWidth * kLineBytes, source + chunk * kLineBytes, own);
      }
    });
    finish(row, to);
  }

 protected:
  // Calls visit(target, row) for this thread's piece, number lane % 8, of lines of the first chunk.
  // Eight threads must copy 128 adjacent bytes, since other patterns are served a thread at a time.
  // A shuffle waits behind the copies before it, so those of kBatch groups of keys come together.
  template <int kWidth, int kBatch = 1, class Visit>
  __device__ void for_pieces(int row, uint32_t lines, Visit visit) const {
    constexpr int kGroupBytes = 8 * kLineBytes, kStride = kProducers * kGroupBytes;
    const unsigned thread = lane();
    uint32_t target = lines + producer_ * kGroupBytes + swizzled(thread / 8, thread % 8);
#pragma unroll 1
    for (unsigned holder = thread / 8, group = producer_; group < kWidth / 8;
         group += kBatch * kProducers, holder += 8 * kBatch, target += kBatch * kStride) {
      int rows[2 * kBatch];
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) rows[i] = __shfl_sync(kWholeWarp, row, holder + 4 * i);
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        visit((target ^ i % 2 * 64) + i % 2 * 4 * kLineBytes + i / 2 * kStride, rows[i]);
      }
    }
  }

  __device__ bool is_first() const { return producer_ == 0; }

  __device__ void finish(int row, const Destination& to) const {
    const uint32_t bits = __ballot_sync(kWholeWarp, row >= 0) >> lane();
    if (lane() % 8 == 0 && key() < kKeys)
      reinterpret_cast<uint8_t*>(&to.key_mask)[unsigned(key()) / 8] = bits;
    to.done.arrive_after_copies();
  }

 private:
  int producer_;
};

// Reads a tile's lists a block ahead, since a load waits behind the copies that are under way.
template <int kKeys, int kProducers>
class ListedEntries : public Gather<kKeys, kProducers> {
 public:
  __device__ ListedEntries(const Tile& tile, const Geometry& geometry, int producer)
      : Gather<kKeys, kProducers>(producer), tile_(tile), geometry_(geometry) {
    if constexpr (kListed) read(0);
  }

  // The row of this lane's key, for each block of entries in turn. It calls wait() before it reads
  // ahead. Otherwise the compiler may start that load first, and the row would have to wait for it.
  template <class Wait>
  __device__ int next_row(const KeyBlock& block, Wait wait) {
    const int row = tile_.listed_row(block.first + this->key(), entry_, geometry_);
    wait();
    read(block.first + kKeys);
    return row;
  }

 private:
  __device__ void read(int first) {
    entry_ = this->key() < kKeys ? tile_.listed(first + this->key(), geometry_) : -1;
  }

  const Tile tile_;  // a copy, since reads of shared memory also wait behind the copies
  const Geometry& geometry_;
  int entry_;
};

}  // namespace c128::attention

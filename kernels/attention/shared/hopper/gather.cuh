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
  const Element* first;
  int stride;
};

// The producers take a block's groups of 8 keys in turn, and each lane finds the row of one key.
template <int kKeys, int kProducers>
class Gather {
 public:
  __device__ explicit Gather(int producer) : producer_(producer) {}

  // The key whose row this lane holds, which is kKeys or more for a spare lane.
  __device__ int key() const { return key_of(lane()); }

  // Starts the copy of a block. `row` is that of this lane's key, or -1 for none.
  template <int kWidth>
  __device__ void copy(const Matrix& matrix, int row, const Destination& to) const {
    for_pieces<kWidth>(row, to.lines, [&](uint32_t target, int own, int piece, bool exists) {
      const Element* source = matrix.first + int64_t(own) * matrix.stride + 8 * piece;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        copy_async(target + chunk * kWidth * kLineBytes, source + chunk * kChunk, exists);
      }
    });
    finish(row, to);
  }

 protected:
  // Calls visit(target, row, piece, exists) for this thread's 16-byte pieces of the first chunk.
  // Eight threads must copy 128 adjacent bytes, since other patterns are served a thread at a time.
  template <int kWidth, class Visit>
  __device__ void for_pieces(int row, uint32_t lines, Visit visit) const {
#pragma unroll 1
    for (int first = 0; key_of(first) < kWidth; first += 4) {
      const unsigned thread = lane(), holder = first + thread / 8, piece = thread % 8;
      const int own = __shfl_sync(kWholeWarp, row, holder);
      visit(lines + swizzled(key_of(holder), piece), max(own, 0), piece, own >= 0);
    }
  }

  __device__ bool is_first() const { return producer_ == 0; }

  __device__ void finish(int row, const Destination& to) const {
    const uint32_t bits = __ballot_sync(kWholeWarp, row >= 0) >> lane();
    if (lane() % 8 == 0 && key() < kKeys)
      reinterpret_cast<uint8_t*>(&to.key_mask)[key() / 8] = bits;
    to.done.arrive_after_copies();
  }

 private:
  __device__ int key_of(unsigned holder) const {
    return (holder / 8 * kProducers + producer_) * 8 + holder % 8;
  }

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

  // The row of this lane's key. Call it for each block of entries in turn.
  __device__ int next_row(const KeyBlock& block) {
    const int row = tile_.listed_row(block.first + this->key(), entry_, geometry_);
    read(block.first + kKeys);
    return row;
  }

 private:
  __device__ void read(int first) {
    entry_ = this->key() < kKeys ? tile_.listed(first + this->key(), geometry_) : -1;
  }

  const Tile& tile_;
  const Geometry& geometry_;
  int entry_;
};

}  // namespace c128::attention

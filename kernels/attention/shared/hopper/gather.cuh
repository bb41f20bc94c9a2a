// Fills a slot with keys from rows that lie anywhere. Hopper's TMA cannot, so the threads copy.
#pragma once

#include "attention/shared/hopper/fragment.cuh"

namespace c128::attention {

// Starts a copy of 4, 8 or 16 bytes, or of zeros. Only the last can bypass L1.
template <int kBytes = 16>
__device__ void copy_piece(uint32_t target, const void* source, bool exists) {
  static constexpr char kCache[] = {'c', kBytes == 16 ? 'g' : 'a', 0};
  asm volatile("cp.async.%4.shared.global [%0], [%1], %3, %2;" ::"r"(target), "l"(source),
               "r"(exists ? kBytes : 0), "n"(kBytes), "C"(kCache)
               : "memory");
}

// A bit for each key of a gathered block. A key that is absent is zeros, and must get no weight.
struct Presence {
  template <int kKeys>
  __device__ bool is_full() const {
    return (kKeys > 32 ? words[0] & words[1] : words[0]) == ~0u;
  }

  template <int kKeys>
  __device__ void hide_absent(float* logits, float value) const {
#pragma unroll
    for (int word = 0; word < kKeys / 32; ++word) {
      const uint32_t own = words[word] >> first_column();
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (!(own >> column(i) & 1)) logits[16 * word + i] = value;
      }
    }
  }

  alignas(8) uint32_t words[2];
};

// A slot that is empty.
struct Destination {
  uint32_t lines;
  Presence& present;
  Barrier& done;
};

struct Matrix {
  const Element* first;
  int stride;
};

// The loaders take a block's groups of 8 keys in turn, and each lane finds the row of one key.
template <int kKeys, int kLoaders>
class Gather {
 public:
  __device__ explicit Gather(int loader) : loader_(loader) {}

  // The key whose row this lane holds, which is kKeys or more for a spare lane.
  __device__ int key() const { return key_of(lane()); }

  // `row` is this lane's, or -1.
  template <int kWidth>
  __device__ void copy(const Matrix& matrix, int row, const Destination& to) const {
    for_pieces<kWidth>(row, to.lines, [&](uint32_t target, int own, int piece, bool exists) {
      const Element* source = matrix.first + int64_t(own) * matrix.stride + 8 * piece;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        copy_piece(target + chunk * kWidth * kLineBytes, source + chunk * kChunk, exists);
      }
    });
    finish(row, to);
  }

 protected:
  // Calls visit(target, row, piece, exists) for this thread's pieces of the first chunk's lines.
  // Eight threads must fill a line from 128 adjacent bytes: other patterns go a thread at a time.
  template <int kWidth, class Visit>
  __device__ void for_pieces(int row, uint32_t lines, Visit visit) const {
#pragma unroll 1
    for (int first = 0; key_of(first) < kWidth; first += 4) {
      const unsigned thread = lane(), holder = first + thread / 8, piece = thread % 8;
      const int own = __shfl_sync(kWholeWarp, row, holder);
      visit(lines + swizzled(key_of(holder), piece), max(own, 0), piece, own >= 0);
    }
  }

  __device__ bool is_first() const { return loader_ == 0; }

  __device__ void finish(int row, const Destination& to) const {
    const uint32_t bits = __ballot_sync(kWholeWarp, row >= 0) >> lane();
    if (lane() % 8 == 0 && key() < kKeys) reinterpret_cast<uint8_t*>(&to.present)[key() / 8] = bits;
    to.done.arrive_after_copies();
  }

 private:
  __device__ int key_of(unsigned holder) const {
    return (holder / 8 * kLoaders + loader_) * 8 + holder % 8;
  }

  int loader_;
};

// Reads a tile's lists a block ahead, since a load waits behind the copies that are under way.
template <int kKeys, int kLoaders>
class ListedEntries : public Gather<kKeys, kLoaders> {
 public:
  __device__ ListedEntries(const Tile& tile, const Geometry& geometry, int loader)
      : Gather<kKeys, kLoaders>(loader), tile_(tile), geometry_(geometry) {
    if constexpr (kListed) read(0);
  }

  // This lane's row, for each block of entries in turn.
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

// The two warpgroups of `grad_listed` that compute the logits' gradient and multiply it by the
// keys.
//
// For the logits each takes half of the tile's rows, and for grad_q every other slice of channels
// and half of the tail.
#pragma once

#include "attention/shared/hopper/grad_listed/block.cuh"
#include "attention/shared/hopper/query.cuh"

namespace c128::attention::grad_listed {

struct Consumer : Role {
  int warp;

  static constexpr int kTailWidth = kChunk / 2;

  struct Gradient {
    float slices[kSlices / 2][kSliceWidth / 2];
    float tail[kTailWidth / 2];
  };

  __device__ int half() const { return warp / 4; }
  __device__ int own_row() const { return QueryRows::kGroupRows * warp + lane() / 4; }

  __device__ void run(const Tile& tile, uint32_t tile_step) {
    Projection& projection = shared.projections[tile_step % 2][own_row()];
    const RowLogits row = prepare(tile, tile_step, projection);
    Gradient grad = {};
    float along_q = 0;  // this thread's part of q · the accumulator

    const Keys keys = keys_of(tile);
    const int blocks = keys.blocks<kKeys>();
#pragma unroll 1
    for (int i = 0; i < blocks; ++i, slot_step += kSlices, ++factor_step) {
      // Elements 4j and 4j + 1 are q · keys, and the next two are grad_out · keys.
      float dots[kKeys / 2];
      if constexpr (kHasTail) park(grad.tail), multiply_tails(dots);
      start_dots(dots);
      const uint64_t seen = seen_keys(tile, block_at(keys, i));
      wait_for_stores();  // of the changed chunks, before their rows are released
      wgmma_wait(dots);
      release_rows(kOfValue, i == blocks - 1);
      release_rows(kOfKey, i == blocks - 1 && !p.normalizes());

      uint32_t pairs[kTerms][kKeys / 8];
      along_q += differentiate(dots, row, seen, pairs);
      kHasTail ? unpark(grad.tail) : shared.factor_ring.wait_empty(factor_step);
      if (kWindowed && i == blocks - 1) {
        const float total = row_sum(along_q);
        if (lane() % 4 == 0) projection.along_q = p.normalizes() ? projection.along_q * total : 0;
      }
      publish(pairs);
      accumulate(grad);
    }
    if constexpr (kHasTail) write_tail(grad, tile);
    write(grad, tile, tile_step);
  }

  // Prepares the warp's rows of q and grad_out in place, and writes their terms of the sink's
  // gradient. It leaves `projection.along_q` to be multiplied by q · the accumulator.
  __device__ RowLogits prepare(const Tile& tile, uint32_t tile_step, Projection& projection) {
    const int row = tile.row + min(own_row(), tile.rows - 1);
    RowGroup::Pieces out;
    const TokenAngles of_token = p.rope.of(row / p.geometry.heads);
    float2 angles[kChunk / 8];
#pragma unroll
    for (int j = 0; j < kChunk / 8; ++j) angles[j] = of_token[j];
    const float lse = a.lse[row], grad_lse = a.grad_lse ? a.grad_lse[row] : 0;
    const float sink = p.sink_of(row);
    RowGroup::fetch(out, a.out_rows + int64_t(row) * kChannels);

    const RowGroup q(shared.rows.group(warp, kOfKey)), grad_out(shared.rows.group(warp, kOfValue));
    shared.row_ring.wait_full(kTerms * tile_step + kOfValue);
    const float delta = grad_out.dot(out) - grad_lse;
    if (p.rotates()) grad_out.rotate(angles);

    shared.row_ring.wait_full(kTerms * tile_step + kOfKey);
    float norm = 1, gain = 1;
    if (p.normalizes()) {
      norm = p.norm.factor(q.sum_of_squares());
      gain = gain_of(norm, own_row() < tile.rows);
      if constexpr (kIsHalf) q.scale(gain);
    }
    __syncwarp();
    if (p.rotates()) q.rotate(angles);
    fence_async();
    if constexpr (kWindowed) keep_changed(tile, kOfKey, q), keep_changed(tile, kOfValue, grad_out);

    // Rows past the tile's end get no weights. An eps of 0 makes their norm's factor infinite.
    if (own_row() >= tile.rows) return RowLogits::none();
    const float rest = __fdividef(norm, gain);
    if (lane() % 4 == 0) {
      projection = {gain, rest * norm / kChannels};
      if (a.sink_terms) a.sink_terms[row] = grad_sink(sink, lse, delta);
    }
    return RowLogits::of(rest * p.scale, lse, delta);
  }

  // Stores the chunks that `grad_keys` cannot read from the inputs.
  __device__ void keep_changed(const Tile& tile, int term, const RowGroup& rows) const {
#pragma unroll 1
    for (int chunk = a.scratch.first_changed(term); chunk < kChunks; ++chunk) {
      Element* kept = a.scratch.changed_chunk(tile.number - p.tiles.begin, term, chunk);
      store_bytes(kept + warp * QueryRows::kGroupRows * kChunk, rows.chunk(chunk),
                  QueryRows::kChunkBytes);
    }
  }

  // The tail's gradient and the dots do not both fit in registers, and a spill would go through L2,
  // whose input sets this kernel's speed. So the tail waits where this warp will put its factors.
  __device__ uint32_t parking(int piece) const {
    return factors(piece / 2) + swizzled(lane(), warp) + piece % 2 * 32 * kLineBytes;
  }

  __device__ void park(const float (&tail)[kTailWidth / 2]) const {
    shared.factor_ring.wait_empty(factor_step);
#pragma unroll
    for (int piece = 0; piece < kTailWidth / 8; ++piece) {
      const auto bits = [&](int i) { return __float_as_uint(tail[4 * piece + i]); };
      store_shared(parking(piece), {bits(0), bits(1), bits(2), bits(3)});
    }
  }

  __device__ void unpark(float (&tail)[kTailWidth / 2]) const {
#pragma unroll
    for (int piece = 0; piece < kTailWidth / 8; ++piece) {
      const uint4 x = load_shared(parking(piece));
      float* four = tail + 4 * piece;
      four[0] = __uint_as_float(x.x), four[1] = __uint_as_float(x.y);
      four[2] = __uint_as_float(x.z), four[3] = __uint_as_float(x.w);
    }
    __syncwarp();
  }

  // grad_out has no tail, so its rows are zeros here, and the left operand is made in registers.
  // There are only enough of those for one step.
  __device__ void multiply_tails(float (&dots)[kKeys / 2]) const {
    shared.slot_ring.wait_full(slot_step);
    fence_async();
    const AlongSum keys(key_tail(), 0);
    const int line = QueryRows::kGroupRows * warp + lane() % 8;
#pragma unroll
    for (int k = 0; k < kChunk / 16; ++k) {
      const uint4 q = load_matrices(q_tail() + swizzled(line, 2 * k + lane() / 16));
      wgmma_begin();
      wgmma<Element, kKeys>(dots, uint4{q.x, 0, q.z, 0}, keys, k, k > 0);
      wgmma_commit();
      wgmma_wait(dots);
    }
  }

  __device__ void start_dots(float (&dots)[kKeys / 2]) const {
    const auto rows = shared.rows.interleaved(half());
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      shared.slot_ring.wait_full(slot_step + slice);
      if (slice == 0 && !kHasTail) fence_async();  // gathered keys were written by threads
      const AlongSum keys(shared.slots[slot_step + slice], kKeys * kLineBytes);
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < kSliceWidth / 16; ++k) {
        wgmma<Element, kKeys>(dots, rows.after_chunks(slice * kSliceChunks), keys, k,
                              kHasTail || slice + k > 0);
      }
      wgmma_commit();
    }
  }

  // A bit for each key of the block that this thread's row sees, from its first column on.
  __device__ uint64_t seen_keys(const Tile& tile, const KeyBlock& block) const {
    uint64_t seen = ~0ull;
    if (!tile.all_see<kKeys>(block)) seen = tile.visible(own_row(), block, p.geometry).bits();
    if (block.of_entries) seen &= key_mask().bits();
    return seen >> first_column();
  }

  // Turns the dots into the logits' gradient and the weights, as packed pairs. Returns the sum of
  // that gradient times q · keys.
  __device__ static float differentiate(const float (&dots)[kKeys / 2], const RowLogits& row,
                                        uint64_t seen, uint32_t (&pairs)[kTerms][kKeys / 8]) {
    float along_q = 0;
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j) {
      float weights[2], grads[2];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float dot = dots[4 * j + e], grad_weight = dots[4 * j + 2 + e];
        const float weight = row.weight(dot);
        weights[e] = seen >> (8 * j + e) & 1 ? weight : 0;
        grads[e] = row.grad_dot(weights[e], grad_weight);
        along_q += grads[e] * dot;
      }
      pairs[kOfKey][j] = pack(grads[0], grads[1]);
      pairs[kOfValue][j] = pack(weights[0], weights[1]);
    }
    return along_q;
  }

  // Stores the factors with a line for each key, and waits for those of the other warps.
  __device__ void publish(const uint32_t (&pairs)[kTerms][kKeys / 8]) const {
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
#pragma unroll
      for (int j = 0; j < kKeys / 8; j += 4) {
        const uint32_t* four = pairs[term] + j;
        store_transposed(factors(term) + swizzled(lane(), warp) + 8 * j * kLineBytes,
                         {four[0], four[1], four[2], four[3]});
      }
    }
    fence_async();
    shared.factor_ring.full(factor_step).arrive();
    shared.factor_ring.wait_full(factor_step);
  }

  // Adds grad_logits · keys, and frees each slice as soon as its product is done.
  __device__ void accumulate(Gradient& grad) const {
    const auto step_of = [&](int own) { return slot_step + 2 * own + half(); };
    for (auto& slice : grad.slices) pin(slice);
    if constexpr (kHasTail) pin(grad.tail);
    wgmma_begin();
    if constexpr (kHasTail) {
      const auto keys = AcrossSum(key_tail(), 0).after_columns(half() * kTailWidth);
#pragma unroll
      for (int k = 0; k < kKeys / 16; ++k) {
        wgmma<Element, kTailWidth>(grad.tail, AcrossSum(factors(kOfKey), 0), keys, k, true);
      }
    }
#pragma unroll
    for (int own = 0; own < kSlices / 2; ++own) {
      const AcrossSum keys(shared.slots[step_of(own)], kKeys * kLineBytes);
#pragma unroll
      for (int k = 0; k < kKeys / 16; ++k) {
        wgmma<Element, kSliceWidth>(grad.slices[own], AcrossSum(factors(kOfKey), 0), keys, k, true);
      }
      wgmma_commit();
    }
    if constexpr (kSlices > 2) {
      wgmma_wait<1>();
      shared.slot_ring.empty(step_of(0)).arrive();
    }
    wgmma_wait();
    for (auto& slice : grad.slices) pin(slice);
    shared.slot_ring.empty(step_of(kSlices / 2 - 1)).arrive();
    shared.factor_ring.empty(factor_step).arrive();
    if constexpr (kHasTail) pin(grad.tail);
  }

  // Rotates the gradient back, applies the norm's derivative, and leaves it in the result's slots.
  __device__ void write(Gradient& grad, const Tile& tile, uint32_t tile_step) {
    const Projection* projections = shared.projections[tile_step % 2];
    const Projection of_row[2] = {projections[tile_row(0)], projections[tile_row(1)]};
    const bool has_rotary = half() == 1 && p.rotates();
    Chunk unrotated = {};  // the rows in shared memory are rotated there
    if (has_rotary && p.normalizes()) unrotated = read_last_chunk(a.q_rows, tile);
#pragma unroll
    for (int own = 0; own < kSlices / 2; ++own, slot_step += 2, ++result_step) {
      // Both slots, since a warp that skipped a phase could mistake an older one for the next.
      shared.slot_ring.wait_full(slot_step), shared.slot_ring.wait_full(slot_step + 1);
#pragma unroll
      for (int number = 0; number < kSliceChunks; ++number) {
        float* sums = grad.slices[own] + number * kChunk / 2;
        const bool is_rotary = has_rotary && own == kSlices / 2 - 1 && number == kSliceChunks - 1;
        Chunk q = {};
        if (is_rotary) {
          rotate_back(sums, p.rope, tile, p.geometry);
          q = unrotated;
        } else if (p.normalizes()) {
          q = shared.rows.load_chunk(kOfKey, (2 * own + half()) * kSliceChunks + number);
        }
        project(sums, q, of_row, is_rotary)
            .store(shared.slots[slot_step + half()] + number * kTileChunkBytes);
      }
      fence_async();
      shared.result_ring.wait_empty(result_step);
      shared.result_ring.full(result_step).arrive();
    }
    release_rows(kOfKey, p.normalizes());
  }

  __device__ void write_tail(const Gradient& grad, const Tile& tile) const {
#pragma unroll
    for (int i = 0; i < kTailWidth / 2; i += 2) {
      const int row = tile_row(row_half(i));
      const int channel = kChannels + half() * kTailWidth + first_column() + column(i);
      Element* target = a.grad_q_rows + int64_t(tile.row + row) * kKeyChannels + channel;
      if (row < tile.rows) {
        *reinterpret_cast<uint32_t*>(target) = pack(grad.tail[i], grad.tail[i + 1]);
      }
    }
  }

  // A chunk of grad_q. Unless it `is_raw`, `q` holds the gain already.
  __device__ static Chunk project(const float* sums, Chunk q, const Projection (&of_row)[2],
                                  bool is_raw) {
#pragma unroll
    for (int i = 0; i < Chunk::kPairs; ++i) {
      const float gain = kIsHalf ? of_row[i % 2].gain : 1;
      const float along_q = kWindowed ? of_row[i % 2].along_q * (is_raw ? gain : 1) : 0;
      const float2 x = unpack(q[i]);
      q[i] = pack(gain * sums[2 * i] - along_q * x.x, gain * sums[2 * i + 1] - along_q * x.y);
    }
    return q;
  }
};

}  // namespace c128::attention::grad_listed

// A warp's running attention of 16 query rows over tiles of keys, on tensor cores. Scores are in units of log 2.
#pragma once
#include "common.cuh"

// The row length of a tile in shared memory. The 16 extra bytes put eight rows into different banks.
template <int D>
constexpr int PITCH = D + 8;

// Starts copying 16 rows into a tile. What lies past `rows` or `columns` becomes zero: a weight of zero would not
// cancel a stale NaN.
template <int D>
INLINE void fetch_rows(u16* tile, const u16* from, int stride, int rows, int columns = D) {
#pragma unroll
  for (int i = 0; i < D / 16; i++) {
    const int piece = 32 * i + lane_id(), row = piece / (D / 8), column = piece % (D / 8) * 8;
    const bool valid = row < rows && column < columns;
    copy_async(tile + row * PITCH<D> + column, valid ? from + row * stride + column : from, valid);
  }
}

// Lane (g, t) of 8 x 4 has rows g and g + 8, as r = 0 and 1, and of every eight columns, 2t and 2t + 1.
template <class T, int D>
struct Softmax {
  u32 query[D / 16][4];
  float out[D / 8][4] = {};
  float top[2] = {-1e30f, -1e30f};  // finite, so that a row which has seen no key yet yields no NaN
  float sum[2] = {};                // this lane's share
  int begin[2], end[2];             // the keys that each row sees

  template <int KEYS>
  INLINE void attend(const u16* keys, const u16* values, int first_key, float scale) {
    const int lane = lane_id();
    float scores[KEYS / 8][4] = {};
    keys += ((lane & 7) + (lane >> 4) * 8) * PITCH<D> + (lane & 8);
#pragma unroll
    for (int d = 0; d < D / 16; d++)
#pragma unroll
      for (int n = 0; n < KEYS / 16; n++) {
        u32 b[4];
        load_matrices(b, keys + 16 * n * PITCH<D> + 16 * d);
        T::mma(scores[2 * n], query[d], b[0], b[1]);
        T::mma(scores[2 * n + 1], query[d], b[2], b[3]);
      }

    u32 weights[KEYS / 16][4];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      if (first_key < begin[r] || first_key + KEYS > end[r]) {
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
          const int key = first_key + i / 2 * 8 + 2 * (lane & 3) + i % 2;
          if (key < begin[r] || key >= end[r]) scores[i / 2][2 * r + i % 2] = -infinity();
        }
      }
      float best = -infinity();
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) best = fmaxf(best, scores[i / 2][2 * r + i % 2]);
      best = fmaxf(top[r], warp_max<4>(best) * scale);
      const float fade = fast_exp2(top[r] - best);
      top[r] = best;
      sum[r] *= fade;
#pragma unroll
      for (int d = 0; d < D / 8; d++) out[d][2 * r] *= fade, out[d][2 * r + 1] *= fade;
#pragma unroll
      for (int n = 0; n < KEYS / 8; n++) {
        const float even = fast_exp2(scores[n][2 * r] * scale - best),
                    odd = fast_exp2(scores[n][2 * r + 1] * scale - best);
        sum[r] += even + odd;
        weights[n / 2][n % 2 * 2 + r] = T::pack(even, odd);
      }
    }

    values += (lane & 15) * PITCH<D> + (lane >> 4) * 8;
#pragma unroll
    for (int n = 0; n < KEYS / 16; n++)
#pragma unroll
      for (int d = 0; d < D / 16; d++) {
        u32 b[4];
        load_matrices_transposed(b, values + 16 * n * PITCH<D> + 16 * d);
        T::mma(out[2 * d], weights[n], b[0], b[1]);
        T::mma(out[2 * d + 1], weights[n], b[2], b[3]);
      }
  }
};

// A query row of a block whose warps each have 16 of them.
struct QueryRow {
  const u16* query;  // null past the last row
  u16* out;
  int begin, end;
};

// Attends the block's rows over keys `begin` to `end`, a tile at a time, while the next is on its way.
// locate(row) describes a row of the block; fetch(tile, first key, are values) has one warp fetch 16 keys or values.
template <class T, int D, class Locate, class Fetch>
INLINE void attend_block(int begin, int end, int head_dim, float scale, Locate locate, Fetch fetch) {
  constexpr int KEYS = D > 128 ? 32 : 64, JOBS = KEYS / 16, TILE_SIZE = KEYS * PITCH<D>;
  u16* tiles = reinterpret_cast<u16*>(shared_memory());  // [2 stages, keys and values, KEYS, PITCH]
  const auto fetch_stage = [&](int stage, int first_key) {
    if (first_key < end)
      for (int job = warp_id(); job < 2 * JOBS; job += warp_count())
        fetch(tiles + 2 * stage * TILE_SIZE + 16 * job * PITCH<D>, first_key + job % JOBS * 16, job >= JOBS);
    commit_copies();
  };
  fetch_stage(0, begin);

  const int column = 2 * (lane_id() & 3);
  Softmax<T, D> softmax;
  u16* outs[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const QueryRow row = locate(16 * warp_id() + 8 * r + (lane_id() >> 2));
    softmax.begin[r] = row.begin, softmax.end[r] = row.end, outs[r] = row.query ? row.out : nullptr;
#pragma unroll
    for (int d = 0; d < D / 8; d++)
      softmax.query[d / 2][d % 2 * 2 + r] = row.query && 8 * d < head_dim ? as<u32>(row.query + 8 * d + column) : 0;
  }

  for (int key = begin, stage = 0; key < end; key += KEYS, stage ^= 1) {
    wait_copies<0>();
    __syncthreads();
    fetch_stage(stage ^ 1, key + KEYS);
    softmax.template attend<KEYS>(tiles + 2 * stage * TILE_SIZE, tiles + (2 * stage + 1) * TILE_SIZE, key, scale);
  }

#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float share = __fdividef(1, warp_sum<4>(softmax.sum[r]));
#pragma unroll
    for (int d = 0; d < D / 8; d++)
      if (outs[r] && 8 * d < head_dim)
        as<u32>(outs[r] + 8 * d + column) = T::pack(softmax.out[d][2 * r] * share, softmax.out[d][2 * r + 1] * share);
  }
}

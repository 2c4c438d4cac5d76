// up x (down x input) for eight tokens, each of which takes its own adapter's two matrices.
//
// The matrices are small, so a launch costs more than reading them, and both products share one. Each block works out
// for itself the few numbers in between. The weights are the tensor cores' 16-row operand. A sum may take its terms in
// any order, so each lane feeds them consecutive ones.
#pragma once
#include "common.cuh"

constexpr int RANK_TILE = 16, OCTET = 8, NO_ADAPTER = 0, PAST_ADAPTERS = 1 << 30;

// Each of the launch's blocks asks for a share.
INLINE void prefetch_together(const u16* from, int count) {
  constexpr int LINE = 64;
#pragma unroll 1
  for (int i = LINE * (threadIdx.x * gridDim.x + blockIdx.x); i < count; i += LINE * blockDim.x * gridDim.x)
    prefetch_line(from + i);
}

struct UpdateArgs {
  const u16* x;
  const u16* down;      // [adapters, parts x rank, columns]
  const u16* up;        // [adapters, rows, rank], one part after another
  const int* adapters;  // for each token, counted from 1
  int tokens, columns, rank, rows, parts;
  int second, third, fourth;  // the row at which each part begins, or `rows`
  int normed;
  float eps;
};

template <class T>
struct Update {
  static constexpr int TILE_SUMS = RANK_TILE * OCTET;
  const UpdateArgs& a;
  const int first, count;  // tokens
  const int mine, lowest;  // adapters: that of this lane's token, and the first that any has
  const bool has_more;     // than that adapter's first tile of ranks
  u16* const low;          // [OCTET, parts x rank], in shared memory. The warps' sums follow it.

  INLINE Update(const UpdateArgs& a, int first, u8* shared)
      : a(a),
        first(first),
        count(min(OCTET, a.tokens - first)),
        mine(lane_id() >> 2 < count ? a.adapters[first + (lane_id() >> 2)] : NO_ADAPTER),
        lowest(after(NO_ADAPTER)),
        has_more(a.rank > RANK_TILE || after(lowest) != PAST_ADAPTERS),
        low(reinterpret_cast<u16*>(shared)) {}

  // The lowest adapter above `last` that one of the tokens has.
  INLINE int after(int last) const {
    int next = mine > last ? mine : PAST_ADAPTERS;
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) next = min(next, __shfl_xor_sync(WHOLE_WARP, next, distance));
    return uniform(next);
  }

  INLINE int part_of(int row) const { return (row >= a.second) + (row >= a.third) + (row >= a.fourth); }

  // The steps below wait for one another, and each would otherwise also wait for memory.
  INLINE void prefetch() const {
    if (lowest == PAST_ADAPTERS) return;
    const int down_size = a.parts * a.rank * a.columns, up_size = a.rows * a.rank;
    prefetch_together(a.down + u64(lowest - 1) * down_size, down_size);
    prefetch_together(a.up + u64(lowest - 1) * up_size, up_size);
  }

  // The whole block fills `low` for some parts.
  INLINE void shrink(int first_part, int end_part) const {
    float* squares = reinterpret_cast<float*>(low + OCTET * a.parts * a.rank);  // [warps, OCTET]
    float* partial = squares + warp_count() * OCTET;                            // [parts, warps, TILE_SUMS]
    for (int adapter = lowest; adapter != PAST_ADAPTERS; adapter = has_more ? after(adapter) : PAST_ADAPTERS)
      for (int row = 0; row < a.rank; row += RANK_TILE) {
#pragma unroll 1
        for (int part = first_part; part < end_part; part++)
          multiply_share(adapter, part * a.rank + row, partial + part * warp_count() * TILE_SUMS,
                         a.normed && part == first_part ? squares : nullptr);
        __syncthreads();
#pragma unroll 1
        for (int start = first_part * TILE_SUMS + 32 * uniform(warp_id()); start < end_part * TILE_SUMS;
             start += blockDim.x) {
          const int item = start + lane_id();
          const int part = item / TILE_SUMS, lane = item % TILE_SUMS >> 2, token = 2 * (lane & 3) + (item & 1);
          const bool takes_it = __shfl_sync(WHOLE_WARP, mine, 4 * token) == adapter;
          float sum = 0, square = 0;
#pragma unroll 16
          for (int warp = 0; warp < warp_count(); warp++) {
            sum += partial[(part * warp_count() + warp) * TILE_SUMS + item % TILE_SUMS];
            if (a.normed) square += squares[warp * OCTET + token];
          }
          if (a.normed) sum *= rsqrtf(__fdividef(square, a.columns) + a.eps);
          if (takes_it)
            low[(token * a.parts + part) * a.rank + row + (lane >> 2) + (item & 2 ? 8 : 0)] = T::pack(sum, 0);
        }
        __syncthreads();
      }
  }

  // A warp's share of the columns, for sixteen rows of an adapter's `down`; and of the input's `squares`, if wanted.
  INLINE void multiply_share(int adapter, int row, float* partial, float* squares) const {
    const int g = lane_id() >> 2, t = lane_id() & 3;
    const u16* down = a.down + (u64(adapter - 1) * a.parts * a.rank + row + g) * a.columns + 8 * t;
    const u16* x = a.x + u64(first + min(g, count - 1)) * a.columns + 8 * t;
    constexpr int RUN = 32, AT_ONCE = 4;
    float sums[4] = {}, squared = 0;
#pragma unroll 1
    for (int start = AT_ONCE * RUN * uniform(warp_id()); start < a.columns; start += AT_ONCE * RUN * warp_count()) {
      Vec upper[AT_ONCE] = {}, lower[AT_ONCE] = {}, b[AT_ONCE];
#pragma unroll
      for (int run = 0; run < AT_ONCE; run++) {
        const int column = start + run * RUN;
        load_once(upper[run], down + column, column < a.columns);
        load_once(lower[run], down + 8 * a.columns + column, column < a.columns);
        b[run] = as<Vec>(x + min(column, a.columns - RUN));
      }
#pragma unroll
      for (int run = 0; run < AT_ONCE; run++) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const u32 weights[4] = {upper[run].word[i], lower[run].word[i], upper[run].word[i + 1],
                                  lower[run].word[i + 1]};
          T::mma(sums, weights, b[run].word[i], b[run].word[i + 1]);
        }
        if (squares && start + run * RUN < a.columns) squared += sum_of_squares<T>(b[run]);
      }
    }
    as<float4>(partial + 4 * threadIdx.x) = {sums[0], sums[1], sums[2], sums[3]};
    if (!squares) return;
    squared = warp_sum<4>(squared);
    if (t == 0) squares[warp_id() * OCTET + g] = squared;
  }

  // A lane's two rows of `up`, and its fragment of a tile of their ranks.
  struct Rows {
    int even, odd;
    u32 weights[4];
  };

  INLINE void fetch(Rows& rows, int adapter, int first_rank, bool wanted = true) const {
    const u16* up = a.up + u64(adapter - 1) * a.rows * a.rank + first_rank + 4 * (lane_id() & 3);
#pragma unroll
    for (int i = 0; i < 4; i++)
      load_constant<4>(rows.weights[i], up + (i % 2 ? rows.odd : rows.even) * a.rank + i / 2 * 2, wanted);
  }

  // With the first fragment that `expand` will need. It may be asked for long before.
  INLINE Rows ask_for(int even, int odd, bool wanted = true) const {
    Rows rows{even, odd, {}};
    fetch(rows, lowest, 0, wanted && lowest != PAST_ADAPTERS);
    return rows;
  }

  // A warp adds to `sums` its rows times one part of the tokens' `low`.
  INLINE void expand(float (&sums)[4], Rows rows, int part) const {
    const u16* own = low + ((lane_id() >> 2) * a.parts + part) * a.rank + 4 * (lane_id() & 3);
    const auto multiply = [&](int adapter, int first_rank) {
      const u64 b = mine == adapter ? as<u64>(own + first_rank) : 0;
      T::mma(sums, rows.weights, u32(b), u32(b >> 32));
    };
    multiply(lowest, 0);
    if (!has_more) return;
    for (int adapter = lowest; adapter != PAST_ADAPTERS; adapter = after(adapter))
#pragma unroll 1
      for (int first_rank = adapter == lowest ? RANK_TILE : 0; first_rank < a.rank; first_rank += RANK_TILE) {
        fetch(rows, adapter, first_rank);
        multiply(adapter, first_rank);
      }
  }
};

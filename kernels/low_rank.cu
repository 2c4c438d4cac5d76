// The `adapted_linear` op: within the `linear` kernel for up to eight tokens, and after the base's product for more.
#include "linear.cuh"
#include "low_rank.cuh"

struct AdaptedArgs {
  LinearArgs linear;
  UpdateArgs update;
  int place;  // in shared memory, past what `linear` uses
};

// In the place of linear.cuh's `NoUpdate`.
template <class T>
struct FusedUpdate : Update<T> {
  using Update<T>::Update;
  using Rows = typename Update<T>::Rows;

  // A gated matrix's rows alternate between the parts.
  INLINE Rows begin_tile(int row, bool gated, bool wanted) const {
    return this->ask_for(gated ? row / 2 : row, gated ? this->a.second + row / 2 : row + 1, wanted);
  }

  INLINE void end_tile(float (&sums)[4], const Rows& rows, bool gated) const {
    this->expand(sums, rows, this->part_of(rows.even));
    if (!gated) return;
    float partners[4] = {};
    this->expand(partners, rows, 1);
    sums[2] = partners[2], sums[3] = partners[3];
  }
};

template <class T, int BITS>
INLINE void adapted(const AdaptedArgs& a) {
  // Most servers hold one adapter. Its first rows set out before the tokens' choices are known.
  prefetch_together(a.update.down, RANK_TILE * a.update.columns);
  const FusedUpdate<T> update(a.update, 0, shared_memory() + a.place);
  update.prefetch();
  wait_for_previous();
  update.shrink(0, a.update.parts);  // It takes the registers that the base's first weights would wait in.
  linear<T, BITS, 1>(a.linear, update);
}
TYPED_KERNELS(adapted_4, 512, AdaptedArgs, adapted<T, 4>)
TYPED_KERNELS(adapted_8, 512, AdaptedArgs, adapted<T, 8>)
TYPED_KERNELS(adapted_16, 512, AdaptedArgs, adapted<T, 16>)

struct LowRankArgs {
  UpdateArgs update;
  ActivationArgs activation;
  const u16* pairs;  // if gated: [tokens, rows], the base's gates and their partners in turn
  u16* out;
  int out_stride;
};

// Grid: shares of the outputs, then runs of eight tokens.
template <class T>
INLINE void low_rank(const LowRankArgs& a) {
  let_next_start();
  wait_for_previous();
  const Update<T> update(a.update, blockIdx.y * OCTET, shared_memory());
  const int g = lane_id() >> 2, t = lane_id() & 3, rows = a.update.rows;
  const int outputs = a.pairs ? rows / 2 : rows, share = ceil_div(outputs / RANK_TILE, gridDim.x) * RANK_TILE;
  const int begin = blockIdx.x * share, end = min(begin + share, outputs);
  if (begin >= end || (update.lowest == PAST_ADAPTERS && !a.pairs)) return;
  if (blockIdx.y == 0) update.prefetch();
  update.shrink(a.pairs ? 0 : update.part_of(begin), a.pairs ? 2 : update.part_of(end - 1) + 1);

  for (int tile = begin + RANK_TILE * warp_id(); tile < end; tile += RANK_TILE * warp_count()) {
    const int row = tile + 2 * g;
    u64 before[2] = {};
#pragma unroll
    for (int i = 0; i < 2; i++)
      if (const u64 token = update.first + 2 * t + i; 2 * t + i < update.count)
        before[i] = a.pairs ? as<u64>(a.pairs + token * rows + 2 * row) : as<u32>(a.out + token * a.out_stride + row);

    float sums[4] = {}, partners[4] = {};
    const auto own = update.ask_for(row, row + 1), theirs = update.ask_for(outputs + row, outputs + row + 1, a.pairs);
    update.expand(sums, own, update.part_of(row));
    if (a.pairs) update.expand(partners, theirs, 1);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (2 * t + i >= update.count) continue;
      const u32 even = u32(before[i]), odd = u32(before[i] >> 32);
      as<u32>(a.out + u64(update.first + 2 * t + i) * a.out_stride + row) =
          a.pairs ? T::pack(gated(T::low(even) + sums[i], T::high(even) + partners[i], a.activation),
                            gated(T::low(odd) + sums[2 + i], T::high(odd) + partners[2 + i], a.activation))
                  : T::pack(T::low(even) + sums[i], T::high(even) + sums[2 + i]);
    }
  }
}
TYPED_KERNELS(low_rank, 512, LowRankArgs, low_rank<T>)

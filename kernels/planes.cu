// The `refine` op: adds a split head's low plane to the likeliest logits that came from its high one.
#include "linear.cuh"

constexpr int WARPS = 8;

// Each quad of lanes gets the low plane's logit for a token of its own. The tensor cores do not care that the rows
// come from all over the matrix, so each quad reads its token's pair of rows in place of the pair that it usually has.
template <class T>
INLINE float low_logit(MatrixView m, int token, const u16* x) {
  constexpr int CHUNK = 8;
  const int pairs_away = token % TILE / 2 - (lane_id() >> 2);
  m.data += 64 * pairs_away, m.scales += 4 * pairs_away, m.zeros += pairs_away;
  float sums[1][4] = {};
  for (int first = 0; first * UNIT < m.columns; first += CHUNK) {
    const int count = m.columns / UNIT - first;
    Unit<T, 4> units[CHUNK] = {};
    load_units(units, m, 0, token / TILE, first, count);
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
      if (i < count) multiply<1>(sums, units[i], x + (first + i) * UNIT + lane_column<4>(0), 0, 1);
  }
  return token % 2 ? sums[0][2] * Unit<T, 4>::correction(1) : sums[0][0] * Unit<T, 4>::correction(0);
}

// Tokens are dealt to the warps in turn, and each warp refines its best eight: no block waits for another.
// Grid: runs of warps, rows. Shared memory holds each thread's best, a float for each warp, and a row of the input.
template <class T>
INLINE void refine(const LinearArgs& a) {
  const int vocabulary = a.matrix.rows, columns = a.matrix.columns;
  const u32 warps = gridDim.x * WARPS;
  float* logits = static_cast<float*>(a.out) + u64(blockIdx.y) * a.out_stride;
  auto& firsts = as<Best[32][WARPS]>(shared_memory());
  float* squares = reinterpret_cast<float*>(&firsts + 1);
  u16* x = reinterpret_cast<u16*>(squares + WARPS);
  wait_for_previous();
  stage<T>(a, [&](int) { return a.x + u64(blockIdx.y) * columns; }, 1, columns, x, 0, a.norm, squares);

  // Each lane starts from the best of its share. Other threads find that for it, so that neighbours read together.
  const u32 for_warp = threadIdx.x % WARPS, for_lane = threadIdx.x / WARPS, step = 32 * warps;
  const Logits share{logits, vocabulary, blockIdx.x * WARPS + for_warp + for_lane * warps, step};
  firsts[for_lane][for_warp] = share.best_after({infinity(), -1});
  __syncthreads();
  Best mine = firsts[lane_id()][warp_id()];
  int token = vocabulary;
  for (int quad = 0; quad < 8; quad++) {
    Best best = mine;
    best.merge_warp();
    if (quad == lane_id() >> 2) token = best.index;
    // The whole warp looks for the next of the lane that has given one up.
    const Logits theirs{logits, vocabulary, best.index % step + lane_id() * step, 32 * step};
    Best next = theirs.best_after(best);
    next.merge_warp();
    if (mine.index == best.index && best.index < vocabulary) mine = next;
  }
  const float low = low_logit<T>(a.matrix, min(token, vocabulary - 1), x);
  __syncwarp();
  if (lane_id() % 4 == 0 && token < vocabulary) logits[token] += low;
}
TYPED_KERNELS(refine, 32 * WARPS, LinearArgs, refine<T>)

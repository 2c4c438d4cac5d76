// A mixture of experts: `route` picks each token's experts and groups the choices by expert, the two products read
// each chosen expert once for every group, and `combine` adds the weighted results to the residual.
// The products here serve a few tokens; those of product.cu serve more.
#include "linear.cuh"

constexpr int MOST_EXPERTS = 512, USUAL_EXPERTS = 128;

struct RouteArgs {
  const float* logits;  // [tokens, stride]
  int* chosen;          // [tokens, fan]: each choice's expert
  float* weights;       // [tokens, fan]
  int* choices;
  Group* groups;
  int* counter;
  int tokens, stride, experts, fan, renormalize, group_size, group_count;
};

// One warp, one token.
template <int MOST>
INLINE void choose(const RouteArgs& a, int token) {
  constexpr int N = MOST / 32;
  float logits[N], top = -infinity(), total = 0;
#pragma unroll
  for (int i = 0; i < N; i++) {
    const int expert = 32 * i + lane_id();
    // A padding token's logits may be anything. Clamping drops a NaN, so that it too picks distinct, real experts.
    logits[i] = expert < a.experts ? fminf(fmaxf(a.logits[token * a.stride + expert], -1e30f), 1e30f) : -infinity();
    top = fmaxf(top, logits[i]);
  }
  top = warp_max(top);
#pragma unroll
  for (int i = 0; i < N; i++) total += fast_exp2((logits[i] - top) * LOG2_E);
  total = warp_sum(total);

  Best mine{-infinity(), 0};  // lane n keeps the n-th choice
  for (int rank = 0; rank < a.fan; rank++) {
    Best best{-infinity(), 0};
#pragma unroll
    for (int i = 0; i < N; i++)
      if (logits[i] > best.score) best = {logits[i], 32 * i + lane_id()};
    best.merge_warp();
#pragma unroll
    for (int i = 0; i < N; i++)
      if (32 * i + lane_id() == best.index) logits[i] = -infinity();
    if (lane_id() == rank) mine = best;
  }
  const float weight = fast_exp2((mine.score - top) * LOG2_E), kept = warp_sum(weight);
  if (lane_id() >= a.fan) return;
  a.chosen[token * a.fan + lane_id()] = mine.index;
  a.weights[token * a.fan + lane_id()] = weight / (a.renormalize ? kept : total);
}

// MOST_EXPERTS threads a block, and a warp for each token. The order of groups, and within one, is left to chance:
// no result depends on it.
INLINE void route_tokens(const RouteArgs& a) {
  __shared__ int placed_choices, placed_groups;
  int* places = reinterpret_cast<int*>(shared_memory());  // [MOST_EXPERTS]
  let_next_start();
  places[threadIdx.x] = 0;
  if (threadIdx.x == 0) placed_choices = placed_groups = 0;
  wait_for_previous();
  const int token = blockIdx.x * warp_count() + warp_id(), choices = a.tokens * a.fan;
  if (token < a.tokens) a.experts <= USUAL_EXPERTS ? choose<USUAL_EXPERTS>(a, token) : choose<MOST_EXPERTS>(a, token);
  if (gridDim.x == 1) __syncthreads();
  else if (!arrives_last(a.counter, gridDim.x)) return;

  for (int i = threadIdx.x; i < choices; i += blockDim.x) atomicAdd(places + __ldcg(a.chosen + i), 1);
  __syncthreads();
  if (const int count = places[threadIdx.x]) {
    const int first = places[threadIdx.x] = atomicAdd(&placed_choices, count);
    Group* group = a.groups + atomicAdd(&placed_groups, ceil_div(count, a.group_size));
    for (int done = 0; done < count; done += a.group_size)
      *group++ = {int(threadIdx.x), first + done, min(a.group_size, count - done)};
  }
  __syncthreads();
  for (int i = threadIdx.x; i < choices; i += blockDim.x) a.choices[atomicAdd(places + __ldcg(a.chosen + i), 1)] = i;
  for (int i = placed_groups + threadIdx.x; i < a.group_count; i += blockDim.x) a.groups[i] = {0, 0, 0};
}
KERNEL(route, MOST_EXPERTS, RouteArgs, route_tokens)

TYPED_KERNELS(experts_4, 512, LinearArgs, linear<T, 4, 1, true>)
TYPED_KERNELS(experts_8, 512, LinearArgs, linear<T, 8, 1, true>)
TYPED_KERNELS(experts_16, 512, LinearArgs, linear<T, 16, 1, true>)

struct CombineArgs {
  const u32* results;  // [tokens, fan, pairs]
  const float* weights;
  const u32* shared;    // [tokens, pairs]: the shared expert's result, if there is one
  const float* logits;  // the last of each token's is the shared expert's gate
  u32* out;
  int pairs, fan, stride;
};

// Grid: tokens, then runs of pairs of columns.
template <class T>
INLINE void combine(const CombineArgs& a) {
  let_next_start();
  wait_for_previous();
  const u64 token = blockIdx.x, pair = blockIdx.y * blockDim.x + threadIdx.x;
  if (pair >= a.pairs) return;
  float low = 0, high = 0;
  const auto add = [&](u32 values, float weight) { low += weight * T::low(values), high += weight * T::high(values); };
  add(a.out[token * a.pairs + pair], 1);
#pragma unroll 8
  for (int rank = 0; rank < a.fan; rank++)
    add(a.results[(token * a.fan + rank) * a.pairs + pair], a.weights[token * a.fan + rank]);
  if (a.shared)
    add(a.shared[token * a.pairs + pair], 1 / (1 + fast_exp2(-LOG2_E * a.logits[(token + 1) * a.stride - 1])));
  a.out[token * a.pairs + pair] = T::pack(low, high);
}
TYPED_KERNELS(combine, 256, CombineArgs, combine<T>)

// Penalties and the draw that engine/ops/sampling.py defines, with no sort.
//
// Blocks share a row's vocabulary, and each finds its best noisy score. The last to finish merges them. That is the
// answer unless the row has filters and the winner is not the likeliest token. Only then does that block find the
// filters' cut-off, by histograms over each token's depth below the top, and draw again.
#include "common.cuh"

struct Draw {
  int first_page, length, prompt_length;
  u32 key_low, key_high;
  int top_k;
  float temperature, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;
};

struct SampleArgs {
  float* logits;
  const Draw* draws;
  const int* pages;
  const int* history;
  float4* parts;
  int* counters;
  int* out;
  int vocabulary;
};

// Depth is counted in steps of 2^-17 nats, down to 32 nats. The noise spans 20, so no deeper token can be drawn.
constexpr int BIN_BITS = 11, BINS = 1 << BIN_BITS, DEEPEST = BINS * BINS - 1;
constexpr float STEPS_PER_NAT = 1 << 17;

INLINE Best nothing() { return {-infinity(), -1}; }

INLINE u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x21f0aaad;
  x = (x ^ x >> 16) * 0x735a2d97;
  return x ^ x >> 15;
}

INLINE float gumbel(const Draw& draw, int token) {
  return -logf(-logf(((mix(mix(token ^ draw.key_low) ^ draw.key_high) >> 9) + 0.5f) * (1.f / (1 << 23))));
}

// Calls visit(token, logit), with eight loads in flight.
template <class Visit>
INLINE void for_each_logit(const float* logits, int begin, int end, Visit visit) {
  for (int first = begin + threadIdx.x; first < end; first += 8 * blockDim.x) {
    float held[8];
#pragma unroll
    for (int i = 0; i < 8; i++) held[i] = __ldcg(logits + min(first + i * int(blockDim.x), end - 1));
#pragma unroll
    for (int i = 0; i < 8; i++)
      if (first + i * int(blockDim.x) < end) visit(first + i * blockDim.x, held[i]);
  }
}

INLINE void penalize(const SampleArgs& a, const Draw& draw, float* logits, int begin, int end, u32* counts) {
  for (int i = threadIdx.x; i < end - begin; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < draw.length; i += blockDim.x) {
    const int token = a.history[a.pages[draw.first_page + i / PAGE] * PAGE + i % PAGE];
    if (token < begin || token >= end) continue;
    if (i < draw.prompt_length) atomicOr(counts + token - begin, 1);
    else atomicAdd(counts + token - begin, 2);
  }
  __syncthreads();
  for (int token = begin + threadIdx.x; token < end; token += blockDim.x)
    if (const u32 count = counts[token - begin]) {
      const float logit = logits[token], produced = count >> 1;
      logits[token] = (logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty) -
                      (produced * draw.frequency_penalty + (produced > 0) * draw.presence_penalty);
    }
  __syncthreads();
}

// The least depth at which the weights of the tokens down to it reach target(their total), among those down to
// `cutoff`. Weights are integers, so the order of the additions cannot change the result.
template <class Depth, class Weight, class Target>
INLINE int find_depth(const SampleArgs& a, const float* logits, int cutoff, u32* bins, Depth depth_of, Weight weight_of,
                      Target target_of) {
  __shared__ int found;
  __shared__ u32 missing;
  int prefix = 0;
  for (int shift = BIN_BITS; shift >= 0; shift -= BIN_BITS) {
    for (int i = threadIdx.x; i < BINS; i += blockDim.x) bins[i] = 0;
    __syncthreads();
    for_each_logit(logits, 0, a.vocabulary, [&](int, float logit) {
      const int depth = depth_of(logit);
      if (depth > cutoff || depth >> shift >> BIN_BITS != prefix) return;
      if (const u32 weight = weight_of(depth)) atomicAdd(bins + (depth >> shift) % BINS, weight);
    });
    __syncthreads();
    if (warp_id() == 0) {
      const u32* mine = bins + lane_id() * (BINS / 32);
      u32 own = 0;
      for (int i = 0; i < BINS / 32; i++) own += mine[(i + lane_id()) % (BINS / 32)];  // staggered across the banks
      u32 through = own;
      for (int distance = 1; distance < 32; distance *= 2) {
        const u32 below = __shfl_sync(WHOLE_WARP, through, max(lane_id() - distance, 0));
        if (lane_id() >= distance) through += below;
      }
      const u32 total = __shfl_sync(WHOLE_WARP, through, 31);
      const u32 target = min(max(shift ? target_of(total) : missing, 1u), total);
      __syncwarp();
      if (through - own < target && target <= through) {
        u32 left = target - (through - own);
        int i = 0;
        while (mine[i] < left) left -= mine[i++];
        found = lane_id() * (BINS / 32) + i, missing = left;
      }
    }
    __syncthreads();
    prefix = prefix * BINS + found;
  }
  return prefix;
}

// `mass` is the sum of exp(-depth) over the vocabulary.
INLINE int apply_filters(const SampleArgs& a, const Draw& draw, const float* logits, int winner, float top, float mass,
                         u32* bins) {
  const float sharpness = 1 / draw.temperature;
  const auto depth_of = [&](float logit) { return int(fminf((top - logit) * sharpness * STEPS_PER_NAT, DEEPEST + 1)); };
  const int winner_depth = depth_of(__ldcg(logits + winner));
  if (winner_depth == 0) return winner;

  int cutoff = DEEPEST;
  if (draw.top_k > 0)
    cutoff =
        find_depth(a, logits, cutoff, bins, depth_of, [](int) { return 1u; }, [&](u32) { return u32(draw.top_k); });
  if (draw.top_p < 1) {
    const float unit = 2147483648.f / mass;
    cutoff = find_depth(
        a, logits, cutoff, bins, depth_of,
        [&](int depth) { return u32(unit * fast_exp2(depth * (-LOG2_E / STEPS_PER_NAT)) + 0.5f); },
        [&](u32 total) { return u32(draw.top_p * total); });
  }
  if (draw.min_p > 0) cutoff = min(cutoff, int(-logf(draw.min_p) * STEPS_PER_NAT));
  if (winner_depth <= cutoff) return winner;

  Best best = nothing();
  for_each_logit(logits, 0, a.vocabulary, [&](int token, float logit) {
    if (depth_of(logit) <= cutoff) best.consider((logit - top) * sharpness + gumbel(draw, token), token);
  });
  best.merge_block();
  return best.index;
}

// Grid: parts, rows. Shared memory holds a word for each token of a part, and at least BINS words.
INLINE void sample_rows(const SampleArgs& a) {
  const Draw draw = a.draws[blockIdx.y];
  const int share = ceil_div(a.vocabulary, gridDim.x), begin = blockIdx.x * share,
            end = min(begin + share, a.vocabulary);
  float* logits = a.logits + u64(blockIdx.y) * a.vocabulary;
  u32* shared = reinterpret_cast<u32*>(shared_memory());
  wait_for_previous();
  if (draw.repetition_penalty != 1 || draw.frequency_penalty != 0 || draw.presence_penalty != 0)
    penalize(a, draw, logits, begin, end, shared);

  // A logit that is not a number beats every other, as token -1.
  Best best = nothing();
  for_each_logit(logits, begin, end, [&](int token, float logit) {
    if (logit < infinity()) best.consider(logit, token);
    else best = {infinity(), -1};
  });
  best.merge_block();

  // Scores are relative to the part's top logit, so that a low temperature does not round the noise away.
  const bool greedy = draw.temperature == 0;
  const float sharpness = greedy ? 1 : 1 / draw.temperature, part_top = best.score;
  float mass = 0;
  best.score = 0;
  if (!greedy && best.index >= 0) {
    best = nothing();
    for_each_logit(logits, begin, end, [&](int token, float logit) {
      const float score = (logit - part_top) * sharpness;
      mass += fast_exp2(score * LOG2_E);
      if (score > -32) best.consider(score + gumbel(draw, token), token);
    });
    best.merge_block();
    mass = block_sum(mass);
  }
  float4* parts = a.parts + blockIdx.y * gridDim.x;
  if (threadIdx.x == 0) parts[blockIdx.x] = {part_top, mass, best.score, __int_as_float(best.index)};
  if (!arrives_last(a.counters + blockIdx.y, gridDim.x)) return;

  // Every warp merges the parts for itself.
  float top = -infinity();
  for (int i = lane_id(); i < gridDim.x; i += 32) top = fmaxf(top, __ldcg(parts + i).x);
  top = warp_max(top);
  best = nothing(), mass = 0;
  for (int i = lane_id(); i < gridDim.x && fabsf(top) < infinity(); i += 32) {
    const float4 part = __ldcg(parts + i);
    const float below = (part.x - top) * sharpness;
    mass += part.y * fast_exp2(below * LOG2_E);
    best.consider(below + part.z, __float_as_int(part.w));
  }
  best.merge_warp();
  mass = warp_sum(mass);
  if (!greedy && best.index >= 0 && (draw.top_k > 0 || draw.top_p < 1 || draw.min_p > 0))
    best.index = apply_filters(a, draw, logits, best.index, top, mass, shared);
  if (threadIdx.x == 0) a.out[blockIdx.y] = best.index;
}
KERNEL(sample, 1024, SampleArgs, sample_rows)

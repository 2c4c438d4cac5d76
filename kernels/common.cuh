#pragma once
#include "ptx.cuh"

constexpr int PAGE = 16;
constexpr float LOG2_E = 1.44269504f;
constexpr u32 WHOLE_WARP = 0xffffffff;

// Rows of `Batch.tokens` and `Batch.sequences`.
struct Token {
  int id, slot, position[3], ahead;
};

struct Sequence {
  int first_token, count, length, first_page;
};

// Defines the kernels `name_float16` and `name_bfloat16`, which run the given call with T as their type.
#define TYPED_KERNELS(name, threads, Args, ...)                         \
  KERNEL(name##_float16, threads, Args, using T = float16; __VA_ARGS__) \
  KERNEL(name##_bfloat16, threads, Args, using T = bfloat16; __VA_ARGS__)

INLINE int lane_id() { return threadIdx.x & 31; }
INLINE int warp_id() { return threadIdx.x >> 5; }
INLINE int warp_count() { return blockDim.x >> 5; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE float infinity() { return __uint_as_float(0x7f800000); }

// A value that all of a warp's lanes have. The shuffle shows the compiler that a branch on it never splits the warp.
// On SM87, each __syncwarp that follows would otherwise wait for loads.
INLINE int uniform(int value) { return __shfl_sync(WHOLE_WARP, value, 0); }

template <class V>
INLINE V& as(void* pointer) {
  return *static_cast<V*>(pointer);
}

template <class V>
INLINE const V& as(const void* pointer) {
  return *static_cast<const V*>(pointer);
}

// Over each run of LANES lanes; all of them get the result.
template <int LANES = 32, class V>
INLINE V warp_sum(V value) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  return value;
}

template <int LANES = 32>
INLINE float warp_max(float value) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
  return value;
}

// For blocks of 32 warps at most. Safe to call again at once.
INLINE float block_sum(float value) {
  __shared__ float sums[32];
  value = warp_sum(value);
  __syncthreads();
  if (lane_id() == 0) sums[warp_id()] = value;
  __syncthreads();
  return warp_sum(lane_id() < warp_count() ? sums[lane_id()] : 0.f);
}

// The highest score seen, and of equals the lowest index.
struct Best {
  float score;
  int index;

  INLINE void consider(float other_score, int other) {
    if (other_score > score || (other_score == score && other < index)) score = other_score, index = other;
  }

  INLINE void merge_warp() {
    for (int distance = 16; distance; distance /= 2)
      consider(__shfl_xor_sync(WHOLE_WARP, score, distance), __shfl_xor_sync(WHOLE_WARP, index, distance));
  }

  INLINE void merge_block() {
    __shared__ Best of_warps[32];
    merge_warp();
    __syncthreads();
    if (lane_id() == 0) of_warps[warp_id()] = *this;
    __syncthreads();
    *this = of_warps[min(lane_id(), warp_count() - 1)];
    merge_warp();
  }
};

// One thread's share of a row of logits.
struct Logits {
  const float* row;
  int vocabulary;
  u32 first, step;

  // The best of those that rank after `last`. With none left, its index is `vocabulary`.
  INLINE Best best_after(const Best& last) const {
    Best best{-infinity(), vocabulary};
    constexpr int AT_ONCE = 8;
    for (int start = first; start < vocabulary; start += AT_ONCE * step) {
      float logits[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) logits[i] = row[min(int(start + i * step), vocabulary - 1)];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const int token = start + i * step;
        const bool is_after = logits[i] < last.score || (logits[i] == last.score && token > last.index);
        if (is_after && token < vocabulary) best.consider(logits[i], token);
      }
    }
    return best;
  }
};

// True in the last of `blocks` blocks to get here, which may then read the others' results with __ldcg. It alone
// combines them, in a fixed order, so the result does not depend on timing. Leaves the counter at zero.
INLINE bool arrives_last(int* counter, int blocks) {
  __shared__ bool last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(counter, 1) == blocks - 1;
    if (last) {
      *counter = 0;
      __threadfence();
    }
  }
  __syncthreads();
  return last;
}

template <class T>
INLINE float sum_of_squares(const Vec& x) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) sum += T::low(x.word[i]) * T::low(x.word[i]) + T::high(x.word[i]) * T::high(x.word[i]);
  return sum;
}

template <class T>
INLINE Vec scaled(Vec x, const Vec& weight, float factor) {
#pragma unroll
  for (int i = 0; i < 4; i++)
    x.word[i] = T::pack(T::low(x.word[i]) * factor * T::low(weight.word[i]),
                        T::high(x.word[i]) * factor * T::high(weight.word[i]));
  return x;
}

// The paged KV cache, and what a token's heads go through on their way into it.
#pragma once
#include "softmax.cuh"

struct AttentionArgs {
  u16* qkv;  // [tokens, heads + 2 kv_heads, D]
  const float* rotation;
  const u16* q_norm;
  const u16* k_norm;
  void* keys;  // [pages, PAGE, kv_heads, D]: 16-bit, or int8 if there are scales
  void* values;
  float* key_scales;  // [pages, PAGE, kv_heads]
  float* value_scales;
  const Token* tokens;
  const Sequence* sequences;
  const int* pages;
  u16* out;
  float* parts;
  int* counters;
  int heads, kv_heads, window;
  int first;                    // the launch's first sequence, and token: all before it are decodes
  int part_pages;               // a decode is not split finer than this
  int token_parts, qkv_stride;  // for cached_attention.cu
  float scale, eps;
};

// One warp norms a head if there is a weight, and rotates it, in place.
template <class T, int D>
INLINE void rotate_head(u16* head, const u16* norm, float eps, const float* rotation) {
  constexpr int N = D / 32;
  float x[N], cos_and_sin[N], squares = 0;  // All is read before any is written, so that the loads wait together.
#pragma unroll
  for (int i = 0; i < N; i++) {
    x[i] = T::low(head[32 * i + lane_id()]), cos_and_sin[i] = rotation[32 * i + lane_id()];
    squares += x[i] * x[i];
  }
  if (norm) {
    const float factor = rsqrtf(warp_sum(squares) / D + eps);
#pragma unroll
    for (int i = 0; i < N; i++) x[i] *= factor * T::low(norm[32 * i + lane_id()]);
  }
#pragma unroll
  for (int i = 0; i < N / 2; i++) {
    const int pair = 32 * i + lane_id();
    const float cos = cos_and_sin[i], sin = cos_and_sin[N / 2 + i], first = x[i], second = x[N / 2 + i];
    const u32 turned = T::pack(first * cos - second * sin, second * cos + first * sin);
    head[pair] = turned, head[D / 2 + pair] = turned >> 16;
  }
}

// One warp caches a key or a value, and leaves in `head` what a later fetch will see. In int8, lanes keep the
// channels that they had in `rotate_head`.
template <class T, int D>
INLINE void cache_head(const AttentionArgs& a, u16* head, int slot, int kv_head, bool is_value) {
  const u64 row = u64(slot) * a.kv_heads + kv_head;
  void* cache = is_value ? a.values : a.keys;
  if (!a.key_scales) {
    __syncwarp();
#pragma unroll
    for (int i = 8 * lane_id(); i < D; i += 256) as<Vec>(static_cast<u16*>(cache) + row * D + i) = as<Vec>(head + i);
    return;
  }
  float largest = 1e-20f;
  for (int i = lane_id(); i < D; i += 32) {
    const float size = fabsf(T::low(head[i]));
    largest = size == size ? fmaxf(largest, size) : infinity();  // No code is NaN, so the scale must carry it.
  }
  const float scale = warp_max(largest) / 127;
  if (lane_id() == 0) (is_value ? a.value_scales : a.key_scales)[row] = scale;
  for (int i = lane_id(); i < D; i += 32) {
    const float code = rintf(T::low(head[i]) / scale);
    static_cast<signed char*>(cache)[row * D + i] = int(code);
    head[i] = T::pack(code * scale, 0);
  }
}

// One warp fetches the first `rows` keys or values of a page into a tile.
template <class T, int D>
INLINE void fetch_page(const AttentionArgs& a, u16* tile, int page, int kv_head, int rows, bool are_values) {
  const u64 first = u64(page) * PAGE * a.kv_heads + kv_head;
  const void* cache = are_values ? a.values : a.keys;
  if (!a.key_scales) return fetch_rows<D>(tile, static_cast<const u16*>(cache) + first * D, a.kv_heads * D, rows);

  const int row = lane_id() >> 1, column = 16 * (lane_id() & 1);
  const u64 mine = first + row * a.kv_heads;
  const float scale = row < rows ? __ldcg((are_values ? a.value_scales : a.key_scales) + mine) : 0;
  Vec codes[D / 32];
#pragma unroll
  for (int i = 0; i < D / 32; i++) codes[i] = as<Vec>(static_cast<const u8*>(cache) + mine * D + 32 * i + column);
#pragma unroll
  for (int i = 0; i < D / 16; i++) {
    Vec wide;
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const u32 pair = codes[i / 2].word[i % 2 * 2 + j / 2] >> j % 2 * 16;
      wide.word[j] = T::pack(static_cast<signed char>(pair) * scale, static_cast<signed char>(pair >> 8) * scale);
    }
    as<Vec>(tile + row * PITCH<D> + i / 2 * 32 + column + i % 2 * 8) = wide;
  }
}

// What a warp or a block has found for one query head. `out` is not yet divided by `sum`.
template <int D>
struct alignas(16) Partial {
  float out[D], top, sum;
};

// Four channels of `count` partials that lie `stride` apart, merged.
struct Merged {
  float4 out;
  float top, sum;
};

template <bool GLOBAL, int D>
INLINE Merged merge(const Partial<D>* partials, int count, int stride, int channel) {
  Merged m{{0, 0, 0, 0}, -1e30f, 0};
#pragma unroll 8
  for (int i = 0; i < count; i++) {
    const Partial<D>& p = partials[i * stride];
    const float4* out = reinterpret_cast<const float4*>(p.out + channel);
    const float2* weight = reinterpret_cast<const float2*>(&p.top);
    const float4 o = GLOBAL ? __ldcg(out) : *out;
    const float2 w = GLOBAL ? __ldcg(weight) : *weight;
    const float top = fmaxf(m.top, w.x), ours = fast_exp2(m.top - top), theirs = fast_exp2(w.x - top);
    m = {{m.out.x * ours + o.x * theirs, m.out.y * ours + o.y * theirs, m.out.z * ours + o.z * theirs,
          m.out.w * ours + o.w * theirs},
         top,
         m.sum * ours + w.y * theirs};
  }
  return m;
}

// A Gated DeltaNet between its two projections: the convolution, the delta rule and the gated norm, in one launch.
//
// A block has one value head of one sequence, and keeps its state S in registers, as the tensor cores' sums, from the
// first token to the last. Tokens go 16 at a time; a decode is a chunk of one. With G the decay's logarithm summed over
// the chunk so far, and S the state before it, token t writes u and reads o:
//
//   u[t] = beta[t] (v[t] - exp(G[t]) S k[t] - sum over i < t of exp(G[t] - G[i]) (k[t] . k[i]) u[i])
//   o[t] = exp(G[t]) S q[t] + sum over i <= t of exp(G[t] - G[i]) (q[t] . k[i]) u[i]
//
// The first is a triangular system of 16 unknowns, which one warp inverts for all the channels.
#include "softmax.cuh"

constexpr int HEAD = 128, TAPS = 4, CHUNK = 16, SAVES = 4;
constexpr int CHANNEL_PAIRS = 3 * HEAD / 2;  // a thread convolves each: of the query, then the key, then the value

// A row of `Batch.states`.
struct StateUse {
  int source;
  struct {
    int after, slot;
  } saves[SAVES];
};

struct DeltaArgs {
  const u16* x;        // [tokens, queries + keys + values + output gates]
  const float* gates;  // [tokens, 2, value heads]: write strengths, then decays
  const u16* convolution;
  const float* log_rates;
  const float* step_biases;
  const u16* norm;
  float* states;  // [slots, value heads, HEAD values, HEAD keys]
  u32* recent;    // [slots, value heads, TAPS - 1, CHANNEL_PAIRS]: the convolution's last inputs
  const Sequence* sequences;
  const StateUse* uses;
  u16* out;
  int key_heads, value_heads;
  float eps;
};

struct ChunkMemory {
  u16 heads[3][CHUNK][PITCH<HEAD>];  // queries, keys, values
  u16 inverse[CHUNK][PITCH<CHUNK>], attention[CHUNK][PITCH<CHUNK>];
  float overlaps[CHUNK][CHUNK], results[CHUNK][HEAD + 4];
  float strength[CHUNK], log_decay[CHUNK];
};

INLINE float fast_exp(float x) { return fast_exp2(LOG2_E * x); }
INLINE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp(-x)); }

// A pair of channels, and what it has last seen.
template <class T>
struct Convolution {
  u32 taps[TAPS], recent[TAPS - 1];

  INLINE u32 step(u32 input) {
    float low = T::low(input) * T::low(taps[TAPS - 1]), high = T::high(input) * T::high(taps[TAPS - 1]);
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++) {
      low += T::low(recent[i]) * T::low(taps[i]), high += T::high(recent[i]) * T::high(taps[i]);
      recent[i] = i + 1 < TAPS - 1 ? recent[i + 1] : input;
    }
    return T::pack(low * sigmoid(low), high * sigmoid(high));
  }
};

// The lane's row of the four 8 x 8 matrices that make a tile's tokens the columns of a product.
template <int WIDTH>
INLINE const u16* as_columns(const u16 (&tile)[CHUNK][WIDTH]) {
  return &tile[(lane_id() & 7) + (lane_id() >> 4) * 8][lane_id() & 8];
}

// Likewise, to make them its rows; or, read transposed, what it sums over.
template <int WIDTH>
INLINE const u16* as_rows(const u16 (&tile)[CHUNK][WIDTH]) {
  return &tile[lane_id() & 15][(lane_id() >> 4) * 8];
}

// 16 x 16 sums, as a warp holds them.
template <class T>
struct Square {
  float sums[2][4] = {};

  INLINE void add(const u32 (&a)[4], const u16* columns) {
    u32 b[4];
    load_matrices(b, columns);
    T::mma(sums[0], a, b[0], b[1]), T::mma(sums[1], a, b[2], b[3]);
  }

  // Calls visit(row, column, sum) for each that this lane holds.
  template <class Visit>
  INLINE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 8; i++)
      visit((lane_id() >> 2) + i % 4 / 2 * 8, i / 4 * 8 + 2 * (lane_id() & 3) + i % 2, sums[i / 4][i % 4]);
  }

  INLINE void as_operand(u32 (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] = T::pack(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
  }
};

// One warp. Tokens past `count` neither write nor decay.
INLINE void read_gates(const DeltaArgs& a, ChunkMemory& m, u64 first, int count, int head) {
  const int token = lane_id();
  float strength = 0, log_decay = 0;
  if (token < count) {
    const float* gates = a.gates + (first + token) * 2 * a.value_heads + head;
    const float step = gates[a.value_heads] + a.step_biases[head];
    strength = sigmoid(gates[0]);
    log_decay = -expf(a.log_rates[head]) * (step > 20 ? step : log1pf(expf(step)));
  }
  for (int distance = 1; distance < CHUNK; distance *= 2) {
    const float earlier = __shfl_sync(WHOLE_WARP, log_decay, max(token - distance, 0));
    if (token >= distance) log_decay += earlier;
  }
  if (token < CHUNK) m.strength[token] = strength, m.log_decay[token] = log_decay;
}

// Keys get length 1, and queries 1 over the root of their size.
template <class T>
INLINE void scale_to_length(ChunkMemory& m, int count) {
  for (int row = warp_id(); row < 2 * count; row += warp_count()) {
    uint2& mine = as<uint2>(&m.heads[row % 2][row / 2][4 * lane_id()]);
    const float x[4] = {T::low(mine.x), T::high(mine.x), T::low(mine.y), T::high(mine.y)};
    const float squares = warp_sum(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]);
    const float factor = rsqrtf((squares + 1e-6f) * (row % 2 ? 1 : HEAD));
    mine = {T::pack(x[0] * factor, x[1] * factor), T::pack(x[2] * factor, x[3] * factor)};
  }
}

// One warp: the decayed products of the chunk's queries, or of its keys, with the keys up to each.
template <class T>
INLINE void relate_tokens(ChunkMemory& m, bool keys) {
  Square<T> products;
#pragma unroll
  for (int d = 0; d < HEAD; d += 16) {
    u32 rows[4];
    load_matrices(rows, as_rows(m.heads[keys]) + d);
    products.add(rows, as_columns(m.heads[1]) + d);
  }
  products.each([&](int token, int earlier, float product) {
    product = earlier <= token ? product * fast_exp(m.log_decay[token] - m.log_decay[earlier]) : 0;
    if (keys) m.overlaps[token][earlier] = product * m.strength[token];
    else m.attention[token][earlier] = T::pack(product, 0);
  });
  __syncwarp();
  if (!keys || lane_id() >= CHUNK) return;
  float column[CHUNK];  // of the inverse of 1 + the overlaps below the diagonal
#pragma unroll
  for (int token = 0; token < CHUNK; token++) {
    column[token] = token == lane_id();
#pragma unroll
    for (int earlier = 0; earlier < token; earlier++) column[token] -= m.overlaps[token][earlier] * column[earlier];
    m.inverse[token][lane_id()] = T::pack(column[token], 0);
  }
}

// Each warp has 16 of the state's values, for all its keys.
template <class T>
INLINE void advance(ChunkMemory& m, Square<T> (&state)[HEAD / 16]) {
  const int first_value = 16 * warp_id();
  Square<T> recalled, results, written;  // [values, tokens]
  u32 operand[4];
#pragma unroll
  for (int d = 0; d < HEAD / 16; d++) {
    state[d].as_operand(operand);
    results.add(operand, as_columns(m.heads[0]) + 16 * d);
    recalled.add(operand, as_columns(m.heads[1]) + 16 * d);
  }
  results.each([&](int, int token, float& sum) { sum *= fast_exp(m.log_decay[token]); });
  recalled.each([&](int value, int token, float& sum) {
    sum = m.strength[token] * (T::low(m.heads[2][token][first_value + value]) - fast_exp(m.log_decay[token]) * sum);
  });
  recalled.as_operand(operand);
  written.add(operand, as_columns(m.inverse));
  written.as_operand(operand);
  results.add(operand, as_columns(m.attention));
  results.each([&](int value, int token, float sum) { m.results[token][first_value + value] = sum; });

  const float whole = m.log_decay[CHUNK - 1], decay = fast_exp(whole);
  written.each([&](int, int token, float& sum) { sum *= fast_exp(whole - m.log_decay[token]); });
  written.as_operand(operand);
#pragma unroll
  for (int d = 0; d < HEAD / 16; d++) {
    u32 keys[4];
    load_matrices_transposed(keys, as_rows(m.heads[1]) + 16 * d);
    state[d].each([&](int, int, float& sum) { sum *= decay; });
    T::mma(state[d].sums[0], operand, keys[0], keys[1]), T::mma(state[d].sums[1], operand, keys[2], keys[3]);
  }
}

// One warp, one token.
template <class T>
INLINE void norm_and_gate(const DeltaArgs& a, const float* result, const u16* gate, u16* out) {
  const int channel = 4 * lane_id();
  const float4 x = as<float4>(result + channel);
  const uint2 weights = as<uint2>(a.norm + channel), gates = as<uint2>(gate + channel);
  const float factor = rsqrtf(warp_sum(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w) / HEAD + a.eps);
  const auto pair = [&](float low, float high, u32 weight, u32 z) {
    return T::pack(low * factor * T::low(weight) * T::low(z) * sigmoid(T::low(z)),
                   high * factor * T::high(weight) * T::high(z) * sigmoid(T::high(z)));
  };
  as<uint2>(out + channel) = {pair(x.x, x.y, weights.x, gates.x), pair(x.z, x.w, weights.y, gates.y)};
}

// Calls visit(this lane's pair of sums, where a slot keeps them).
template <class T, class Visit>
INLINE void each_pair(Square<T> (&state)[HEAD / 16], float* slot, Visit visit) {
  float* mine = slot + (16 * warp_id() + (lane_id() >> 2)) * HEAD + 2 * (lane_id() & 3);
#pragma unroll
  for (int i = 0; i < HEAD / 4; i++)
    visit(&state[i / 4].sums[i / 2 % 2][i % 2 * 2], as<float2>(mine + i % 2 * 8 * HEAD + i / 2 * 8));
}

// Grid: value heads, sequences. Eight warps.
template <class T>
INLINE void delta(const DeltaArgs& a) {
  ChunkMemory& m = as<ChunkMemory>(shared_memory());
  const int head = blockIdx.x, key_head = head / (a.value_heads / a.key_heads);
  const int values_start = 2 * a.key_heads * HEAD, gates_start = values_start + a.value_heads * HEAD;
  const int stride = gates_start + a.value_heads * HEAD;
  const bool convolves = threadIdx.x < CHANNEL_PAIRS;
  const int part = threadIdx.x / (HEAD / 2), within = threadIdx.x % (HEAD / 2) * 2;
  const int channel = within + (part < 2 ? (part * a.key_heads + key_head) * HEAD : values_start + head * HEAD);
  let_next_start();

  // Earlier steps wrote the state, so it arrives while the projection is still running.
  const Sequence sequence = a.sequences[blockIdx.y];
  const StateUse& use = a.uses[blockIdx.y];
  const auto state_in = [&](int slot) { return a.states + (u64(slot) * a.value_heads + head) * HEAD * HEAD; };
  const auto recent_in = [&](int slot, int i) -> u32& {
    return a.recent[((u64(slot) * a.value_heads + head) * (TAPS - 1) + i) * CHANNEL_PAIRS + threadIdx.x];
  };
  Square<T> state[HEAD / 16];
  Convolution<T> convolution = {};
  if (use.source >= 0)
    each_pair(state, state_in(use.source), [](float* sums, float2 kept) { sums[0] = kept.x, sums[1] = kept.y; });
#pragma unroll
  for (int i = 0; i < TAPS; i++) {
    if (!convolves) break;
    convolution.taps[i] = a.convolution[channel * TAPS + i] | u32(a.convolution[(channel + 1) * TAPS + i]) << 16;
    if (use.source >= 0 && i < TAPS - 1) convolution.recent[i] = recent_in(use.source, i);
  }
  wait_for_previous();

  for (int done = 0, save = 0; done < sequence.count;) {
    const int save_after = save < SAVES ? use.saves[save].after : 0;  // 0 once there are no more
    const int count = min(CHUNK, (save_after ? save_after : sequence.count) - done);
    const u64 first = sequence.first_token + done;
    if (convolves) {
      u32 inputs[CHUNK];
#pragma unroll
      for (int t = 0; t < CHUNK; t++) inputs[t] = t < count ? as<u32>(a.x + (first + t) * stride + channel) : 0;
#pragma unroll
      for (int t = 0; t < CHUNK; t++) as<u32>(&m.heads[part][t][within]) = t < count ? convolution.step(inputs[t]) : 0;
    } else if (warp_id() == warp_count() - 1) {
      read_gates(a, m, first, count, head);
    }
    __syncthreads();
    scale_to_length<T>(m, count);
    __syncthreads();
    if (warp_id() < 2) relate_tokens<T>(m, warp_id());
    __syncthreads();
    advance(m, state);
    __syncthreads();
    for (int t = warp_id(); t < count; t += warp_count())
      norm_and_gate<T>(a, m.results[t], a.x + (first + t) * stride + gates_start + head * HEAD,
                       a.out + ((first + t) * a.value_heads + head) * HEAD);

    done += count;
    for (; save < SAVES && use.saves[save].after == done; save++) {
      const int slot = use.saves[save].slot;
      each_pair(state, state_in(slot), [](float* sums, float2& kept) { kept = {sums[0], sums[1]}; });
#pragma unroll
      for (int i = 0; i < TAPS - 1; i++)
        if (convolves) recent_in(slot, i) = convolution.recent[i];
    }
  }
}
// A block has 256 threads. With registers for twice as many, two share an SM, and each fills the other's waits.
TYPED_KERNELS(delta, 512, DeltaArgs, delta<T>)

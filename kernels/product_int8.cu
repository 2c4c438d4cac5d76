// The product of packed weights and many tokens on the int8 tensor cores, which do twice the work of the 16-bit ones.
//
// `round_input` gives the input a scale for each token and span of 128 columns, and each row of weights one scale.
// `product_int8` widens the codes to int8 under that scale, in registers. A span's integer sums then cost one
// multiply-add each. engine/ops/reference/rounded.py is the plain form of this arithmetic.
#include "product_results.cuh"

constexpr int SPAN = 2 * UNIT, RUN_TOKENS = 128;
constexpr float LARGEST_INPUT = 127, LARGEST_WEIGHT = 126;  // which leaves room for rounding a group's multiplier

// An integer of 22 bits that is added to these bits is added to the float, which spares its conversion.
constexpr float OFFSET = 0x1.8p23f;
constexpr int OFFSET_BITS = 0x4b400000;

// One span of a run of tokens, as the lanes read it.
struct Span {
  Vec values[RUN_TOKENS / 8][2][32];  // octet, unit, lane
  float scales[RUN_TOKENS];
};

struct RoundedArgs {
  MatrixView matrix;
  OutputArgs output;
  const u16* x;
  const u16* norm;
  Span* spans;        // [runs, spans]
  float2* of_tokens;  // the sum of the token's scales, and the factor of its norm
  float* row_scales;
  int tokens;
  float eps;
};

INLINE u32 nearest_bits(float value, float factor) { return __float_as_int(fmaf(value, factor, OFFSET)); }

// One warp. A lane takes 16 columns at a time.
template <class T>
INLINE void round_token(const RoundedArgs& a, int token) {
  const int columns = a.matrix.columns, spans = ceil_div(columns, SPAN), lane = lane_id(), place = token % RUN_TOKENS;
  const u16* x = a.x + u64(token) * columns;
  float squares = 0, scales = 0;
#pragma unroll 2
  for (int first = 0; first < spans; first += 4) {
    const int column = first * SPAN + 16 * lane, span = column / SPAN;
    float values[16] = {}, largest = 0;
    if (column < columns) {
#pragma unroll
      for (int run = 0; run < 2; run++) {
        const Vec raw = as<Vec>(x + column + 8 * run);
        const u32 ones = T::pack(1, 1);
        const Vec weight = a.norm ? as<Vec>(a.norm + column + 8 * run) : Vec{{ones, ones, ones, ones}};
        squares += sum_of_squares<T>(raw);
#pragma unroll
        for (int i = 0; i < 4; i++) {
          values[8 * run + 2 * i] = T::low(raw.word[i]) * T::low(weight.word[i]);
          values[8 * run + 2 * i + 1] = T::high(raw.word[i]) * T::high(weight.word[i]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 16; i++) largest = fmaxf(largest, fabsf(values[i]));
    // Every span adds OFFSET times its scale to the sums. Under alternate signs, that stays small.
    const float scale = fmaxf(warp_max<8>(largest), 1e-20f) * (span % 2 ? -1 / LARGEST_INPUT : 1 / LARGEST_INPUT);
    const auto pair = [&, inverse = __fdividef(1, scale)](int i) {
      return __byte_perm(nearest_bits(values[i], inverse), nearest_bits(values[i + 1], inverse), 0x40);
    };
    Vec bytes;
#pragma unroll
    for (int i = 0; i < 4; i++) bytes.word[i] = __byte_perm(pair(4 * i), pair(4 * i + 2), 0x5410);
    if (span >= spans) continue;
    Span& to = a.spans[token / RUN_TOKENS * spans + span];
    to.values[place / 8][lane / 4 % 2][place % 8 * 4 + lane % 4] = bytes;
    if (lane % 8 == 0) to.scales[place] = scale, scales += scale;
  }
  squares = warp_sum(squares), scales = warp_sum(scales);
  // Rounding would hide a value that is no number. Here it spoils the token's results, as it should.
  const float factor = (a.norm ? rsqrtf(squares / columns + a.eps) : 1) + 0 * squares;
  if (lane == 0) a.of_tokens[token] = {scales, factor};
}

// One warp. A lane takes a pair of rows in every fourth group.
template <class T, int BITS>
INLINE void scale_tile(const RoundedArgs& a, int tile) {
  constexpr int TOP = (1 << BITS) - 1;
  const MatrixView& m = a.matrix;
  const int pairs = (m.columns >> m.group_shift) * 8;
  float largest[2] = {1e-20f, 1e-20f};
#pragma unroll 8
  for (int i = lane_id(); i < pairs; i += 32) {
    const u64 pair = u64(tile) * pairs + i;
    const u32 scales = as<u32>(m.scales + 4 * pair), zeros = BITS == 8 ? as<u16>(m.zeros + 2 * pair) : m.zeros[pair];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const int zero = zeros >> BITS * r & TOP;
      largest[r] = fmaxf(largest[r], fabsf(r ? T::high(scales) : T::low(scales)) * max(zero, TOP - zero));
    }
  }
#pragma unroll
  for (int r = 0; r < 2; r++) {
    for (int distance = 8; distance < 32; distance *= 2)
      largest[r] = fmaxf(largest[r], __shfl_xor_sync(WHOLE_WARP, largest[r], distance));
    if (lane_id() < 8) a.row_scales[tile * TILE + 2 * lane_id() + r] = largest[r] / LARGEST_WEIGHT;
  }
}

// A warp for each token, then one for each tile.
template <class T, int BITS>
INLINE void round_input(const RoundedArgs& a) {
  let_next_start();
  wait_for_previous();
  const int warp = blockIdx.x * warp_count() + warp_id();
  if (warp < a.tokens) round_token<T>(a, warp);
  else if ((warp - a.tokens) * TILE < a.matrix.rows) scale_tile<T, BITS>(a, warp - a.tokens);
}

// What a code of row r is multiplied by, where it lies. An odd row's nibble stays in the top of its byte.
template <int BITS>
INLINE constexpr u32 place_value(int r) {
  return BITS == 4 && r ? 16 : 1;
}

// A unit's two int8 fragments. One integer multiply-add makes two weights, each with eight bits after the point.
template <class T, int BITS>
INLINE void widen(const Unit<T, BITS>& unit, const float (&to_fixed)[2], u32 (&fragments)[2][4]) {
  constexpr u32 TOP = (1 << BITS) - 1, BOTH = 0x00010001, HALF = 0x80;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const u32 step = nearest_bits(r ? T::high(unit.scales) : T::low(unit.scales), to_fixed[r]) - OFFSET_BITS;
    const u32 mask = TOP * place_value<BITS>(r);
    const u32 start = (HALF - (unit.zeros >> (BITS == 8 ? 8 * r : 0) & mask) * step) * BOTH;
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const u32 word = unit.data[BITS == 8 ? r : 0].word[j];
      const u32 first = word & mask * BOTH, second = BITS == 8 ? __byte_perm(word, 0, 0x4341) : word >> 8 & mask * BOTH;
      fragments[j / 2][j % 2 * 2 + r] = __byte_perm(first * step + start, second * step + start, 0x7531);
    }
  }
}

template <int BITS, class S>
struct RoundedStage {
  Span x;
  HeldWeights<BITS, S> weights[2];
};

// `values` and `scales` are where this lane's lie in the span. While one octet is multiplied, the next is read and the
// last is scaled. Short of registers, the compiler would have each wait for the other; the barrier keeps this order.
template <class S>
INLINE void multiply_span(Sums<S>& sums, const u32 (&weights)[2][S::TILES][2][4], const Span& span, u32 values,
                          u32 scales) {
  int exact[2][S::TILES][4];
  const auto read = [&](int octet, int unit) { return *at<Vec>(span.values[octet][unit], values); };
  const auto scale = [&](int octet) {
    const float2 by = *at<float2>(span.scales + 8 * octet, scales);
#pragma unroll
    for (int i = 0; i < 4 * S::TILES; i++)
      sums[i / 4][octet][i % 4] += __int_as_float(exact[octet % 2][i / 4][i % 4]) * (i % 2 ? by.y : by.x);
  };
  Vec x[2] = {read(0, 0), read(0, 1)};
#pragma unroll
  for (int octet = 0; octet < S::OCTETS; octet++) {
#pragma unroll
    for (int i = 0; i < 4 * S::TILES; i++) exact[octet % 2][i / 4][i % 4] = OFFSET_BITS;
#pragma unroll
    for (int unit = 0; unit < 2; unit++) {
#pragma unroll
      for (int step = 0; step < 2; step++)
#pragma unroll
        for (int i = 0; i < S::TILES; i++)
          mma_int8(exact[octet % 2][i], weights[unit][i][step], x[unit].word[2 * step], x[unit].word[2 * step + 1]);
      if (octet + 1 < S::OCTETS) x[unit] = read(octet + 1, unit);
    }
    if (octet > 0) scale(octet - 1);
    __syncwarp();
  }
  scale(S::OCTETS - 1);
}

// The grid is that of product.cuh, with no splits.
template <class T, int BITS, int STAGES>
INLINE void product_int8(const RoundedArgs& a) {
  using S = Shape<2, RUN_TOKENS / 8, 4, 1, STAGES>;
  constexpr int AHEAD = STAGES - 1, SPAN_VECTORS = sizeof(Span) / sizeof(Vec);
  const MatrixView& m = a.matrix;
  const int run = blockIdx.z * gridDim.x + blockIdx.x, spans = ceil_div(m.columns, SPAN);
  let_next_start();
  wait_for_previous();
  if (run * RUN_TOKENS >= a.tokens) return;

  auto* stages = reinterpret_cast<RoundedStage<BITS, S>*>(shared_memory());
  WeightFetcher<BITS, S> fetcher(m, 0, blockIdx.y * S::ROWS, 0);
  const Vec* x = reinterpret_cast<const Vec*>(a.spans + run * spans) + threadIdx.x;
  // A last span may lack its second unit. Whatever lies there meets zeros.
  const auto fetch_next = [&](int stage, int span) {
#pragma unroll
    for (int i = 0; i < 2; i++)
      fetcher.fetch(stages[stage].weights[i], m, i, 2 * span + i, (2 * span + i) * UNIT < m.columns);
    Vec* to = reinterpret_cast<Vec*>(&stages[stage].x) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < SPAN_VECTORS; i += S::THREADS)
      copy_async_if<16>(span < spans && (i + S::THREADS <= SPAN_VECTORS || i + threadIdx.x < SPAN_VECTORS), to + i,
                        x + i);
    commit_copies();
    fetcher.advance(2);
    x += SPAN_VECTORS;
  };
#pragma unroll 1
  for (int i = 0; i < AHEAD; i++) fetch_next(i, i);

  const int t = lane_id() & 3, pair = (8 * warp_id() + (lane_id() >> 2)) * S::TILES,
            row = blockIdx.y * S::ROWS + 2 * pair;
  const auto row_scale = [&](int r) { return a.row_scales[min(row + r, m.rows - 1)]; };
  const WeightReader<BITS, S> reader(pair, m.group_shift);
  const u32 values = kept(sizeof(Vec) * lane_id()), scales = kept(sizeof(float2) * t);
  float to_fixed[S::TILES][2];
#pragma unroll
  for (int r = 0; r < 2 * S::TILES; r++)
    to_fixed[r / 2][r % 2] = __fdividef(256 / place_value<BITS>(r % 2), row_scale(r));

  Sums<S> sums = {};
#pragma unroll 1
  for (int span = 0, stage = 0; span < spans; span++) {
    Unit<T, BITS> held[2][S::TILES];
    u32 weights[2][S::TILES][2][4];
    wait_copies<AHEAD - 1>();
    __syncthreads();
#pragma unroll
    for (int unit = 0; unit < 2; unit++) reader.read(held[unit], stages[stage].weights[unit]);
    fetch_next(stage ? stage - 1 : AHEAD, span + AHEAD);
#pragma unroll
    for (int unit = 0; unit < 2; unit++)
#pragma unroll
      for (int i = 0; i < S::TILES; i++) widen(held[unit][i], to_fixed[i], weights[unit][i]);
    multiply_span<S>(sums, weights, stages[stage].x, values, scales);
    stage = stage == AHEAD ? 0 : stage + 1;
  }
  __syncthreads();

#pragma unroll
  for (int n = 0; n < 2 * S::OCTETS; n++) {
    const float2 token = a.of_tokens[run * RUN_TOKENS + n / 2 * 8 + 2 * t + n % 2];
#pragma unroll
    for (int r = 0; r < 2 * S::TILES; r++) {
      float& sum = sums[r / 2][n / 2][r % 2 * 2 + n % 2];
      sum = fmaf(-OFFSET, token.x, sum) * token.y * row_scale(r);
    }
  }
  const Group tokens{0, run * RUN_TOKENS, min(RUN_TOKENS, a.tokens - run * RUN_TOKENS)};
  write_results<T, 16, S>(a.output, sums, row, 2 * t, tokens, nullptr);
}

TYPED_KERNELS(round_input_4, 256, RoundedArgs, round_input<T, 4>)
TYPED_KERNELS(round_input_8, 256, RoundedArgs, round_input<T, 8>)
TYPED_KERNELS(product_int8_4, 128, RoundedArgs, product_int8<T, 4, 3>)
TYPED_KERNELS(product_int8_8, 128, RoundedArgs, product_int8<T, 8, 2>)

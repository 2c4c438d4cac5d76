// How the product kernel's sums become its output: the bias, then the activation, then the gate or residual.
#pragma once
#include "epilogue.cuh"
#include "product_stage.cuh"

struct OutputArgs {
  ActivationArgs activation;
  const u16* bias;
  void* out;
  int rows, stride, epilogue;
  int aligned;  // whether each token's results start on 16 bytes
};

// A lane's sums: by pair of rows and octet, then in the tensor cores' own order.
template <class S>
using Sums = float[S::TILES][S::OCTETS][4];

// Any two adjacent rows of one token, at any alignment.
template <class T>
INLINE void finish_pair(const OutputArgs& o, u64 token, int row, float even, float odd) {
  float values[2] = {even, odd};
  const int count = min(2, o.rows - row);
  u16* out = static_cast<u16*>(o.out) + token * o.stride;
  float* floats = static_cast<float*>(o.out) + token * o.stride;
#pragma unroll
  for (int r = 0; r < 2; r++)
    if (o.bias && r < count) values[r] += T::low(o.bias[row + r]);
  if (o.epilogue == GATE) {
    if (count > 0) out[row / 2] = T::pack(gated(values[0], values[1], o.activation), 0);
    return;
  }
#pragma unroll
  for (int r = 0; r < 2; r++) {
    if (!is_none(o.activation)) values[r] = activated(values[r], o.activation);
    if (o.epilogue == ADD && r < count) values[r] += T::low(out[row + r]);
    if (o.epilogue == ADD_FLOAT && r < count) values[r] += floats[row + r];
  }
#pragma unroll
  for (int r = 0; r < 2; r++) {
    if (r >= count) return;
    if (in_float(o.epilogue)) floats[row + r] = values[r];
    else out[row + r] = T::pack(values[r], 0);
  }
}

// In all that follow, a lane has adjacent rows from `row` on, and two tokens of each octet from `token` on.
// This one serves the edges. It goes through shared memory, as a loop cannot index registers.
template <class T, int BITS, class S>
INLINE void write_pairs(const OutputArgs& o, const Sums<S>& sums, int row, int token, const Group& group,
                        const int* choices) {
  float4* mine = reinterpret_cast<float4*>(shared_memory()) + threadIdx.x * S::TILES;
#pragma unroll 1
  for (int octet = 0; token + 8 * octet < group.count && octet < S::OCTETS; octet++) {
#pragma unroll
    for (int each = 0; each < S::OCTETS; each++)
#pragma unroll
      for (int i = 0; i < S::TILES; i++)
        if (each == octet) mine[i] = {sums[i][each][0], sums[i][each][1], sums[i][each][2], sums[i][each][3]};
#pragma unroll 1
    for (int i = 0; i < 2 * S::TILES; i++) {
      const float* sum = &mine[i / 2].x + i % 2;
      if (const int which = token + 8 * octet + i % 2; which < group.count)
        finish_pair<T>(o, choices ? choices[group.first + which] : group.first + which, row + i / 2 * 2,
                       sum[0] * Unit<T, BITS>::correction(0), sum[2] * Unit<T, BITS>::correction(1));
    }
  }
}

template <class T, int BITS, class S>
INLINE void write_vectors(const OutputArgs& o, Sums<S>& sums, int row, int token, const Group& group,
                          const int* choices) {
  constexpr int ROWS = 2 * S::TILES, TOKENS = 2 * S::OCTETS;
  using Pairs = Several<u32, ROWS / 2>;
  const auto value = [&](int n, int r) -> float& { return sums[r / 2][n / 2][r % 2 * 2 + n % 2]; };
  const auto offset = [](int n) { return n / 2 * 8 + n % 2; };
  u32 places[TOKENS];
#pragma unroll
  for (int n = 0; n < TOKENS; n++) places[n] = group.first + token + offset(n);
  if (choices) {
#pragma unroll
    for (int n = 0; n < TOKENS; n++) places[n] = choices[group.first + min(token + offset(n), group.count - 1)];
  }
  const auto each_token = [&](auto* column, auto visit) {
#pragma unroll
    for (int n = 0; n < TOKENS; n++)
      if (offset(n) < group.count - token) visit(n, column + u64(places[n]) * u32(o.stride));
  };
  const auto activate = [&](int first) {
#pragma unroll
    for (int r = first; r < ROWS; r += 2)
#pragma unroll
      for (int n = 0; n < TOKENS; n++) value(n, r) = activated(value(n, r), o.activation);
  };
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    const float bias = o.bias ? T::low(o.bias[row + r]) : 0;
#pragma unroll
    for (int n = 0; n < TOKENS; n++) value(n, r) = value(n, r) * Unit<T, BITS>::correction(r % 2) + bias;
  }
  if (!is_none(o.activation)) {
    activate(0);
    if (o.epilogue != GATE) activate(1);
  }

  u16* out = static_cast<u16*>(o.out);
  if (in_float(o.epilogue)) {
    each_token(static_cast<float*>(o.out) + row, [&](int n, float* to) {
#pragma unroll
      for (int r = 0; r < ROWS; r += 4) {
        const float4 was = o.epilogue == ADD_FLOAT ? as<float4>(to + r) : float4{};
        as<float4>(to + r) = {was.x + value(n, r), was.y + value(n, r + 1), was.z + value(n, r + 2),
                              was.w + value(n, r + 3)};
      }
    });
    return;
  }
  if (o.epilogue == GATE) {
    each_token(out + row / 2, [&](int n, u16* to) {
      Several<u32, ROWS / 4> pairs;
#pragma unroll
      for (int r = 0; r < ROWS; r += 4)
        pairs.item[r / 4] = T::pack(value(n, r) * value(n, r + 1), value(n, r + 2) * value(n, r + 3));
      as<decltype(pairs)>(to) = pairs;
    });
    return;
  }
  if (o.epilogue == ADD) {
    Pairs before[TOKENS] = {};  // all at once, so that the loads wait together
    each_token(out + row, [&](int n, u16* from) { before[n] = as<Pairs>(from); });
#pragma unroll
    for (int n = 0; n < TOKENS; n++)
#pragma unroll
      for (int r = 0; r < ROWS; r += 2)
        value(n, r) += T::low(before[n].item[r / 2]), value(n, r + 1) += T::high(before[n].item[r / 2]);
  }
  each_token(out + row, [&](int n, u16* to) {
    Pairs pairs;
#pragma unroll
    for (int r = 0; r < ROWS; r += 2) pairs.item[r / 2] = T::pack(value(n, r), value(n, r + 1));
    as<Pairs>(to) = pairs;
  });
}

// The block must have finished with its shared memory.
template <class T, int BITS, class S>
INLINE void write_results(const OutputArgs& o, Sums<S>& sums, int row, int token, const Group& group,
                          const int* choices) {
  if (o.aligned && row + 2 * S::TILES <= o.rows) write_vectors<T, BITS, S>(o, sums, row, token, group, choices);
  else if (row < o.rows) write_pairs<T, BITS, S>(o, sums, row, token, group, choices);
}

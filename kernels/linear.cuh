// out = weights x input for a few tokens, with the norm before it and the bias, gate or residual after it.
//
// The time goes to reading the weights, so they stream straight into registers, a chunk ahead of their use, and
// the first chunk is asked for before the previous kernel has finished. They are the tensor cores' 16-row operand and
// the tokens are the 8-column one, so eight tokens cost what one does. The input waits in shared memory.
#pragma once
#include "epilogue.cuh"
#include "matrix.cuh"

struct LinearArgs {
  MatrixView matrix;  // with experts, the first of a stack
  ActivationArgs activation;
  const u16* x;
  const u16* norm;  // only with one slab
  const u16* bias;
  void* out;
  const Group* groups;
  const int* choices;  // by group: the row of `out`, and divided by `fan`, of `x`
  int tokens, out_stride, epilogue, fan;
  int split_shift;  // 2^this warps share a tile's columns, so that a narrow matrix still fills the GPU
  int stage_shift;  // 2^this warps, 8 at most, share a token while the input is staged
  int slab_units;   // the columns of the input that fit shared memory at once
  int prefetch;     // bytes that each warp asks L2 for while the previous kernel runs; in 4 bits, none
  float eps;
};

// A warp's place in its stream of chunks: through its share of a slab, then the slabs, then its tiles.
template <int CHUNK>
struct Cursor {
  int part, tile, slab, unit, end;

  INLINE void enter_slab(const LinearArgs& a) {
    const int units = min(a.slab_units, a.matrix.columns / UNIT - slab);
    const int share = ((units - 1) >> a.split_shift) + 1;
    unit = slab + part * share;
    end = min(unit + share, slab + units);
  }

  INLINE int count(const LinearArgs& a) const { return tile * TILE < a.matrix.rows ? end - unit : 0; }

  // Returns whether it is still in the same slab.
  INLINE bool advance(const LinearArgs& a) {
    unit += CHUNK;
    if (unit < end) return true;
    slab += a.slab_units;
    if (slab * UNIT >= a.matrix.columns) slab = 0, tile += gridDim.x * (warp_count() >> a.split_shift);
    enter_slab(a);
    return false;
  }
};

// Brings some columns of the tokens into `to`, and norms them there.
template <class T, class Source>
INLINE void stage(const LinearArgs& a, Source source, int tokens, int columns, u16* to, int pitch, const u16* norm,
                  float* squares) {
  const int sharing = 1 << a.stage_shift, first_token = warp_id() >> a.stage_shift,
            token_step = warp_count() >> a.stage_shift;
  const int first = 8 * (threadIdx.x & (32 * sharing - 1)), step = 256 * sharing;
#pragma unroll 1
  for (int token = first_token; token < tokens; token += token_step) {
    const u16* x = source(token);
#pragma unroll 1
    for (int i = first; i < columns; i += step) copy_async(to + token * pitch + i, x + i);
  }
  commit_copies();
  wait_copies<0>();
  if (a.norm) {
#pragma unroll 1
    for (int token = first_token; token < tokens; token += token_step) {
      float sum = 0;
#pragma unroll 2
      for (int i = first; i < columns; i += step) sum += sum_of_squares<T>(as<Vec>(to + token * pitch + i));
      sum = warp_sum(sum);
      if (lane_id() == 0) squares[token * sharing + (warp_id() & (sharing - 1))] = sum;
    }
    __syncthreads();
#pragma unroll 1
    for (int token = first_token; token < tokens; token += token_step) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 8; i++) sum += i < sharing ? squares[token * sharing + i] : 0;
      const float factor = rsqrtf(__fdividef(sum, columns) + a.eps);
#pragma unroll 2
      for (int i = first; i < columns; i += step)
        as<Vec>(to + token * pitch + i) = scaled<T>(as<Vec>(to + token * pitch + i), as<Vec>(norm + i), factor);
    }
  }
  __syncthreads();
}

template <int BITS>
INLINE void prefetch_tiles(const LinearArgs& a, int tile) {
  const MatrixView& m = a.matrix;
  const int part = warp_id() & ((1 << a.split_shift) - 1), share = 2 * BITS * m.columns >> a.split_shift;
  for (int left = a.prefetch; left > 0 && (tile + 1) * TILE <= m.rows; left -= share) {
    prefetch_to_l2(m.data + ((u64(tile) << a.split_shift) + part) * share, min(share, left));
    if (BITS < 16 && part == 0) {
      const u64 groups = m.columns >> m.group_shift;
      prefetch_to_l2(m.scales + tile * groups * 32, groups * 32);
      if (groups % 2 == 0)
        prefetch_to_l2(m.zeros + tile * groups * 2 * BITS, groups * 2 * BITS);  // whole 16 bytes only
    }
    tile += gridDim.x * (warp_count() >> a.split_shift);
  }
}

template <int OCTETS, class T, int BITS>
INLINE void multiply(float (&sums)[OCTETS][4], const Unit<T, BITS>& unit, const u16* x, int pitch, int tokens) {
#pragma unroll
  for (int run = 0; run < 2; run++) {
    u32 first[4], second[4];
    unit.fragment(2 * run, first);
    unit.fragment(2 * run + 1, second);
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const int token = min(8 * octet + (lane_id() >> 2), tokens - 1);
      const Vec b = as<Vec>(x + token * pitch + lane_column<BITS>(run) - lane_column<BITS>(0));
      T::mma(sums[octet], first, b.word[0], b.word[1]);
      T::mma(sums[octet], second, b.word[2], b.word[3]);
    }
  }
}

// Two adjacent outputs of one token. `before` is what an ADD adds to.
template <class T>
INLINE void write_pair(const LinearArgs& a, u64 token, int row, float even, float odd, u32 before) {
  if (a.epilogue != GATE && !is_none(a.activation))
    even = activated(even, a.activation), odd = activated(odd, a.activation);
  if (in_float(a.epilogue)) {
    float* out = static_cast<float*>(a.out) + token * a.out_stride + row;
    const bool has_odd = row + 1 < a.matrix.rows;
    if (a.epilogue == ADD_FLOAT) even += out[0], odd += out[has_odd];
    out[0] = even;
    if (has_odd) out[1] = odd;
    return;
  }
  u16* out = static_cast<u16*>(a.out) + token * a.out_stride;
  if (a.epilogue == GATE) out[row / 2] = T::pack(gated(even, odd, a.activation), 0);
  else as<u32>(out + row) = T::pack(even + T::low(before), odd + T::high(before));
}

// What low_rank.cu replaces, to add adapters. As a tile ends, a warp fills zeroed `sums` with what it gains.
struct NoUpdate {
  INLINE int begin_tile(int row, bool gated, bool wanted) const { return 0; }
  INLINE void end_tile(float (&sums)[4], int begun, bool gated) const {}
};

// OCTETS is the tokens of one block, in eights. Grid: shares of the tiles, then groups of experts' choices.
template <class T, int BITS, int OCTETS, bool EXPERTS, int GROUP, class Update>
INLINE void linear_in_groups(const LinearArgs& a, const Update& update) {
  constexpr int HALF = BITS == 4 ? 4 : 2;   // units in half a chunk; a chunk and the sums must fit 128 registers
  constexpr int PAD = BITS == 16 ? 32 : 8;  // puts the 16-byte reads of two tokens into different banks
  const MatrixView& m = a.matrix;
  const int warp = uniform(warp_id());
  const int g = lane_id() >> 2, t = lane_id() & 3, split = 1 << a.split_shift;
  let_next_start();
  if (EXPERTS) wait_for_previous();  // which weights to read is not known before
  const Group group = EXPERTS ? a.groups[blockIdx.y] : Group{0, 0, a.tokens};
  const int tokens = group.count;
  if (EXPERTS && tokens == 0) return;
  const auto out_row = [&](int token) -> u32 { return EXPERTS ? a.choices[group.first + token] : group.first + token; };
  const int pitch = a.slab_units * UNIT + PAD;
  const bool leader = (warp & (split - 1)) == 0, one_slab = a.slab_units * UNIT >= m.columns;

  float* partial = reinterpret_cast<float*>(shared_memory());                  // [warps, OCTETS, 32, 4]
  u16* input = reinterpret_cast<u16*>(partial + warp_count() * OCTETS * 128);  // [tokens, pitch]
  u16* norm = input + tokens * pitch;                                          // [columns]

  Cursor<2 * HALF> at{warp & (split - 1), int(blockIdx.x + (warp >> a.split_shift) * gridDim.x), 0};
  at.enter_slab(a);
  Unit<T, BITS> halves[2][HALF] = {};
  const auto load = [&](int half, int count) {
    load_units<GROUP>(halves[half], m, group.expert, at.tile, at.unit + half * HALF, count - half * HALF);
  };
  u32 bias = 0;
  const auto load_bias = [&] {
    load_constant<4>(bias, a.bias + at.tile * TILE + 2 * g, a.bias && at.tile * TILE + 2 * g < m.rows);
  };
  load(0, at.count(a));
  load(1, at.count(a));
  bool first_chunk = true;
  load_bias();
  if (a.norm)
    for (int column = 8 * threadIdx.x; column < m.columns; column += 8 * blockDim.x)
      copy_async(norm + column, a.norm + column);
  if (BITS > 4 && !EXPERTS && lane_id() == 0) prefetch_tiles<BITS>(a, at.tile);
  wait_for_previous();

  for (int round = blockIdx.x; round * TILE < m.rows; round += gridDim.x * (warp_count() >> a.split_shift)) {
    const int first_row = at.tile * TILE, row = first_row + 2 * g;
    const bool writes = leader && row < m.rows;
    const auto begun = update.begin_tile(row, a.epilogue == GATE, writes);
    float sums[OCTETS][4] = {};
    u32 before[2 * OCTETS] = {};
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
      const int token = i / 2 * 8 + 2 * t + i % 2;
      if (!EXPERTS && a.epilogue == ADD && writes && token < tokens)
        before[i] = as<u32>(static_cast<u16*>(a.out) + u64(out_row(token)) * a.out_stride + row);
    }

    do {
      if (!one_slab) __syncthreads();
      const auto source = [&](int token) {
        return a.x + u64(out_row(token) / (EXPERTS ? a.fan : 1)) * m.columns + at.slab * UNIT;
      };
      if (!one_slab || round == blockIdx.x)
        stage<T>(a, source, tokens, min(a.slab_units * UNIT, m.columns - at.slab * UNIT), input, pitch, norm, partial);
      for (bool more = true; more;) {
        const u16* x = input + (at.unit - at.slab) * UNIT + lane_column<BITS>(0);
        const int count = at.count(a);
        const auto multiply_first = [&](int half, int units) {
#pragma unroll
          for (int i = 0; i < HALF; i++)
            if (i < units) multiply<OCTETS>(sums, halves[half][i], x + (half * HALF + i) * UNIT, pitch, tokens);
        };
        const auto multiply_half = [&](int half) {  // With no branch between them, a whole half's units interleave.
          if (BITS < 16 && count >= (half + 1) * HALF) multiply_first(half, HALF);
          else multiply_first(half, count - half * HALF);
        };
        if constexpr (BITS == 16) {
          more = at.advance(a);
          multiply_half(0), multiply_half(1);
          load(0, at.count(a)), load(1, at.count(a));
        } else {
          // Unpacking takes as long as loading, so one half loads while the other is unpacked. A warp can only wait
          // for all its loads at once, so each half's loads must follow the other's arrival: they depend on a zero bit
          // of it. The barriers keep the compiler from moving the loads down to their use.
          load(1, first_chunk ? 0 : count + (halves[0][0].zeros >> 31));
          __syncwarp();
          first_chunk = false;
          multiply_half(0);
          more = at.advance(a);
          load(0, at.count(a) + (halves[1][0].zeros >> 31));
          __syncwarp();
          multiply_half(1);
        }
      }
    } while (at.slab);

    if (split > 1) {
      float4* mine = reinterpret_cast<float4*>(partial) + warp * OCTETS * 32 + lane_id();
      if (round != blockIdx.x) __syncthreads();
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++)
        mine[32 * octet] = {sums[octet][0], sums[octet][1], sums[octet][2], sums[octet][3]};
      __syncthreads();
#pragma unroll 4
      for (int other = 1; leader && other < split; other++)
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
          const float4 theirs = mine[32 * (other * OCTETS + octet)];
          sums[octet][0] += theirs.x, sums[octet][1] += theirs.y, sums[octet][2] += theirs.z,
              sums[octet][3] += theirs.w;
        }
    }
    float gained[4] = {};
    if (leader && first_row < m.rows) update.end_tile(gained, begun, a.epilogue == GATE);
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
      const int token = i / 2 * 8 + 2 * t + i % 2;
      const auto result = [&](int r, float bias) {
        return sums[i / 2][2 * r + i % 2] * Unit<T, BITS>::correction(r) + bias + gained[2 * r + i % 2];
      };
      if (writes && token < tokens)
        write_pair<T>(a, out_row(token), row, result(0, T::low(bias)), result(1, T::high(bias)), before[i]);
    }
    load_bias();
  }
}

// In 4 bits, working out the scales' addresses would take a tenth of the instructions, so the usual group has own code.
template <class T, int BITS, int OCTETS, bool EXPERTS = false, class Update = NoUpdate>
INLINE void linear(const LinearArgs& a, const Update& update = {}) {
  if constexpr (BITS == 4)
    if (1 << a.matrix.group_shift == USUAL_GROUP)
      return linear_in_groups<T, BITS, OCTETS, EXPERTS, USUAL_GROUP>(a, update);
  linear_in_groups<T, BITS, OCTETS, EXPERTS, ANY_GROUP>(a, update);
}

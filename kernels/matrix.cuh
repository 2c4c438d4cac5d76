// A weight matrix as a warp reads it, in units of 16 rows by 64 columns. Lane (g, t) of 8 x 4 holds 16 columns of rows
// 2g and 2g + 1. A dot product does not care about the order of its terms, so a lane takes whichever columns make its
// loads 16 bytes wide, and reads the same columns of the input. engine/ops/packed.py describes the packed layout.
#pragma once
#include "common.cuh"

constexpr int TILE = 16, UNIT = 64;
constexpr int ANY_GROUP = 0, USUAL_GROUP = 32;  // in 4 bits

struct MatrixView {
  const u8* data;
  const u8* scales;
  const u8* zeros;
  int rows, columns, group_shift;
};

// The first column of a lane's first or second run of eight.
template <int BITS>
INLINE int lane_column(int run) {
  return BITS == 16 ? 8 * (lane_id() & 3) + 32 * run : 16 * (lane_id() & 3) + 8 * run;
}

template <class T, int BITS>
struct Unit {
  Vec data[BITS / 4];
  u32 scales, zeros;

  // Fragments hold the weights times a power of two. This undoes it for row r.
  static INLINE float correction(int r) {
    return (BITS < 16 && T::MANTISSA == 7 ? 0x1p33f : 1) / (BITS == 4 && r ? 16 : 1);
  }

  // The tensor-core fragment for this lane's columns 4 step to 4 step + 3: register 2h + r is pair h of row r.
  INLINE void fragment(int step, u32 (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int h = i / 2, r = i % 2;
      if constexpr (BITS == 16) a[i] = data[2 * r + step / 2].word[step % 2 * 2 + h];
      else a[i] = dequantize(data[BITS == 8 ? r : 0].word[step], h, r);
    }
  }

  // Decoding is bound by these few instructions, so codes are never converted: their bits are read as numbers. The
  // odd row's nibble stays in the top of its byte, 16 times too large.
  INLINE u32 dequantize(u32 word, int h, int r) const {
    constexpr u32 MINUS_ZERO = 0x80008000, ZERO_MASK = BITS == 8 ? 0x00ff00ff : 0x00f0000f;
    const u32 mask = BITS == 8 ? 0x00ff00ff : 0x000f000f << 4 * r;
    const u32 both_zeros = __byte_perm(zeros, 0, BITS == 8 ? 0x4140 : 0x4040);
    if constexpr (T::MANTISSA == 7) {
      // A byte read as bfloat16 is its value times 2^-133.
      constexpr u32 LARGE = 0x71807180;  // 2^100
      const u32 minus_zeros = mask_and_flip(both_zeros, ZERO_MASK, MINUS_ZERO);
      if constexpr (BITS == 4) {
        // One multiply-add does it all. Rounding zero x scale shifts a group by a thirtieth of a step at most.
        const u32 large = T::fma(scales, LARGE, MINUS_ZERO);
        return T::fma(word >> 8 * h & mask, spread(large, r), spread(T::fma(minus_zeros, large, MINUS_ZERO), r));
      }
      // In 8 bits that shift could be half a step, so the zero is subtracted first, exactly.
      const u32 codes = __byte_perm(word, 0, h ? 0x4341 : 0x4240);
      return T::fma(T::fma(codes, LARGE, spread(T::fma(minus_zeros, LARGE, MINUS_ZERO), r)), spread(scales, r),
                    MINUS_ZERO);
    } else {
      // float16 lacks the range for that. Set into the mantissa of 1024, a code is exact, and the zero cancels the
      // 1024.
      const u32 minus_zero = spread(mask_and_flip(both_zeros, ZERO_MASK, 0xe400e400), r);
      return T::fma(T::fma(mask_and_flip(word >> 8 * h, mask, 0x64006400), 0x3c003c00, minus_zero), spread(scales, r),
                    MINUS_ZERO);
    }
  }
};

// Loads `count` consecutive units of a tile, N at most, from one of a stack of matrices. If the GROUP of columns that
// share a scale is given, and no wider than a unit, the scales' addresses differ by constants.
template <int GROUP = ANY_GROUP, class T, int BITS, int N>
INLINE void load_units(Unit<T, BITS> (&units)[N], const MatrixView& m, int stacked, int tile, int first, int count) {
  const int g = lane_id() >> 2;
  if constexpr (BITS == 16) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const u64 row = stacked * m.rows + min(tile * TILE + 2 * g + r, m.rows - 1);
      const u8* from = m.data + 2 * (row * m.columns + first * UNIT + lane_column<16>(0));
#pragma unroll
      for (int i = 0; i < 2 * N; i++) load_once(units[i / 2].data[2 * r + i % 2], from + 64 * i, i / 2 < count);
    }
  } else {
    // Counts columns through the tiles, one after another.
    const u32 start = u32(stacked * m.rows / TILE + tile) * m.columns + first * UNIT;
    const u8* from = m.data + u64(start) * 2 * BITS + 16 * lane_id();
    const u32 column = start + lane_column<BITS>(0);
#pragma unroll
    for (int i = 0; i < N; i++) {
#pragma unroll
      for (int r = 0; r < BITS / 4; r++) load_once(units[i].data[r], from + 128 * BITS * i + 512 * r, i < count);
      u64 pair = ((column + i * UNIT) >> m.group_shift) * 8 + g;
      if constexpr (GROUP != ANY_GROUP) pair = u64(column / GROUP * 8 + g) + i * UNIT / GROUP * 8;
      load_constant<4>(units[i].scales, m.scales + pair * 4, i < count);
      load_constant<BITS / 4>(units[i].zeros, m.zeros + pair * (BITS / 4), i < count);
    }
  }
}

template <class T, int BITS>
INLINE Unit<T, BITS> load_unit(const MatrixView& m, int tile, int unit) {
  Unit<T, BITS> held[1] = {};
  load_units(held, m, 0, tile, unit, 1);
  return held[0];
}

// The 8-bit unit that two planes were split from.
template <class T>
INLINE Unit<T, 8> joined(const Unit<T, 4>& high, const Unit<T, 4>& low) {
  constexpr u32 NIBBLES = 0x0f0f0f0f;
  const auto bytes = [](u32 above, u32 below, int r) {
    return (above >> 4 * r & NIBBLES) << 4 | below >> 4 * r & NIBBLES;
  };
  Unit<T, 8> whole{{}, low.scales, 0};
#pragma unroll
  for (int r = 0; r < 2; r++) {
    whole.zeros |= (bytes(high.zeros, low.zeros, r) & 0xff) << 8 * r;
#pragma unroll
    for (int i = 0; i < 4; i++) whole.data[r].word[i] = bytes(high.data[0].word[i], low.data[0].word[i], r);
  }
  return whole;
}

// Calls write(r, run, eight weights) for all that this lane holds of one unit.
template <class T, int BITS, class Write>
INLINE void read_unit(const Unit<T, BITS>& held, Write write) {
#pragma unroll
  for (int run = 0; run < 2; run++) {
    u32 a[4], b[4];
    held.fragment(2 * run, a);
    held.fragment(2 * run + 1, b);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const auto weights = [&](u32 pair) {
        return T::fma(pair, T::pack(held.correction(r), held.correction(r)), 0x80008000);
      };
      write(r, run, Vec{{weights(a[r]), weights(a[2 + r]), weights(b[r]), weights(b[2 + r])}});
    }
  }
}

// A weight matrix as a warp reads it, in units of 16 rows by 64 columns. Lane (g, t) of 8 x 4 holds 16 columns of rows
// 2g and 2g + 1. A dot product does not care about the order of its terms, so a lane takes whichever columns make its
// loads 16 bytes wide, and reads the same columns of the input. engine/ops/packed.py describes the packed layout.
#pragma once
#include "common.cuh"

constexpr int TILE = 16, UNIT = 64;

struct Matrix {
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

  // The tensor-core fragment for this lane's columns 4 step to 4 step + 3: register 2h + r is pair h of row r.
  INLINE void fragment(int step, u32 (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int h = i / 2, r = i % 2;
      if constexpr (BITS == 16) a[i] = data[2 * r + step / 2].word[step % 2 * 2 + h];
      else a[i] = dequantize(BITS == 4 ? data[0].word[step] >> 4 * i : data[r].word[step] >> 8 * h, r);
    }
  }

  // Setting a code into the mantissa of 2^MANTISSA converts it with no conversion instruction, whose rate is low.
  // The same offset on the zero point cancels it exactly.
  INLINE u32 dequantize(u32 codes, int r) const {
    constexpr u32 OFFSET = T::MANTISSA == 10 ? 0x64006400 : 0x43004300, MASK = (0x10001 << BITS) - 0x10001;
    constexpr u32 MINUS_ONE = T::MANTISSA == 10 ? 0xbc00bc00 : 0xbf80bf80, MINUS_ZERO = 0x80008000;
    const auto offset = [](u32 pair) {
      if (BITS <= T::MANTISSA) return mask_and_flip(pair, MASK, OFFSET);
      // bfloat16 has room for seven bits. The eighth picks 128 or 256 to subtract, which leaves code - 128.
      return T::fma(mask_and_flip(pair, 0x00800080, 0x43804380), MINUS_ONE, mask_and_flip(pair, 0x007f007f, OFFSET));
    };
    const u32 zero = offset(BITS == 4 ? zeros * 0x10001 >> 4 * r : __byte_perm(zeros, 0, r ? 0x4141 : 0x4040));
    return T::fma(T::fma(zero, MINUS_ONE, offset(codes)), spread(scales, r), MINUS_ZERO);
  }
};

// Loads `count` consecutive units of a tile, N at most.
template <class T, int BITS, int N>
INLINE void load_units(Unit<T, BITS> (&units)[N], const Matrix& m, int tile, int first, int count) {
  const int g = lane_id() >> 2;
  if constexpr (BITS == 16) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const u64 row = min(tile * TILE + 2 * g + r, m.rows - 1);
      const u8* from = m.data + 2 * (row * m.columns + first * UNIT + lane_column<16>(0));
#pragma unroll
      for (int i = 0; i < 2 * N; i++) load_once(units[i / 2].data[2 * r + i % 2], from + 64 * i, i / 2 < count);
    }
  } else {
    const u32 start = u32(tile) * m.columns + first * UNIT;  // counts columns through the tiles, one after another
    const u8* from = m.data + u64(start) * 2 * BITS + 16 * lane_id();
#pragma unroll
    for (int i = 0; i < N; i++) {
#pragma unroll
      for (int r = 0; r < BITS / 4; r++) load_once(units[i].data[r], from + 128 * BITS * i + 512 * r, i < count);
      const u32 pair = ((start + lane_column<BITS>(0) + i * UNIT) >> m.group_shift) * 8 + g;
      load_constant<4>(units[i].scales, m.scales + u64(pair) * 4, i < count);
      load_constant<BITS / 4>(units[i].zeros, m.zeros + u64(pair) * (BITS / 4), i < count);
    }
  }
}

// Calls write(r, run, eight weights) for all that this lane holds of one unit.
template <class T, int BITS, class Write>
INLINE void read_unit(const Matrix& m, int tile, int unit, Write write) {
  Unit<T, BITS> held[1] = {};
  load_units(held, m, tile, unit, 1);
#pragma unroll
  for (int run = 0; run < 2; run++) {
    u32 a[4], b[4];
    held[0].fragment(2 * run, a);
    held[0].fragment(2 * run + 1, b);
#pragma unroll
    for (int r = 0; r < 2; r++) write(r, run, Vec{{a[r], a[2 + r], b[r], b[2 + r]}});
  }
}

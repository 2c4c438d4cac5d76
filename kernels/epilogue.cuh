// What the two kernels of the `linear` op share: what follows the product, and how experts' tokens are grouped.
#pragma once
#include "common.cuh"

enum Epilogue { STORE, ADD, GATE, STORE_FLOAT, ADD_FLOAT };

INLINE bool in_float(int epilogue) { return epilogue >= STORE_FLOAT; }

// Every activation is x sigmoid(first x + third x^3 + fifth x^5). All zeros stand for none.
struct ActivationArgs {
  float first, third, fifth;
};

INLINE bool is_none(const ActivationArgs& f) { return f.first == 0; }

INLINE float activated(float x, const ActivationArgs& f) {
  constexpr float SATURATED = 50;  // Past this square, a negative fifth power would turn the sigmoid back.
  const float square = fminf(x * x, SATURATED);
  return __fdividef(x, 1 + fast_exp2(-LOG2_E * x * (f.first + square * (f.third + square * f.fifth))));
}

INLINE float gated(float gate, float up, const ActivationArgs& f) {
  return (is_none(f) ? gate : activated(gate, f)) * up;
}

// Up to a block's worth of the choices that fell on one expert. A choice is token x fan + rank.
struct Group {
  int expert, first, count;
};

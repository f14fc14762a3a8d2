// The activation functions, each with its derivative.
#pragma once

#include "common/activation.h"
#include "common/casts.cuh"

namespace sgmm {

struct Point {
  float value;
  float slope;
};

constexpr float kMinusLog2E = -1.4426950408889634f;

// x * sigmoid(z), given z * kMinusLog2E and the slope of z.
__device__ inline Point weigh_by_sigmoid(float x, float exponent, float steepness) {
  float power, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1.f + power));
  const float value = x * sigmoid;
  // 1 - sigmoid, in whichever form neither cancels nor meets an infinite power.
  const float rest = power < 1.f ? power * sigmoid : 1.f - sigmoid;
  return {value, fmaf(value * rest, steepness, sigmoid)};
}

// x * sigmoid(linear * x): SiLU and quick GeLU, in half the instructions of a `SigmoidUnit`.
struct Swish {
  float linear;

  __device__ Point operator()(float x) const {
    return weigh_by_sigmoid(x, x * (linear * kMinusLog2E), linear);
  }
};

// x * sigmoid(linear * x + cubic * x^3) up to a limit: GeLU and clamped SiLU.
struct SigmoidUnit {
  const Activation& activation;

  __device__ Point operator()(float input) const {
    const float x = smaller(input, activation.limit);
    // Far out the sigmoid is flat, and an infinite square would turn its zero slope into NaN.
    const float square = fminf(x * x, 1e30f);
    const Point point = weigh_by_sigmoid(
        x, x * fmaf(activation.cubic * kMinusLog2E, square, activation.linear * kMinusLog2E),
        fmaf(3.f * activation.cubic, square, activation.linear));
    return {point.value, input > activation.limit ? 0.f : point.slope};
  }
};

struct Relu {
  __device__ Point operator()(float x) const { return {larger(x, 0.f), x > 0.f ? 1.f : 0.f}; }
};

struct SquaredRelu {
  __device__ Point operator()(float x) const {
    const float positive = larger(x, 0.f);
    return {positive * positive, 2.f * positive};
  }
};

// What a gated activation does to its second half. Only a `SigmoidUnit` has a limit.
template <class Function>
__device__ Point clip_up(const Function&, float up) {
  return {up, 1.f};
}

__device__ inline Point clip_up(const SigmoidUnit& unit, float up) {
  const Activation& activation = unit.activation;
  return {larger(smaller(up, activation.limit), -activation.limit) + activation.offset,
          fabsf(up) > activation.limit ? 0.f : 1.f};
}

// For any family but kNone. A trap for that one would make the quantizers spill registers.
template <class Use>
__device__ void with_function(const Activation& activation, Use use) {
  switch (activation.family) {
    case Activation::Family::kSwish:
      return use(Swish{activation.linear});
    case Activation::Family::kSigmoid:
      return use(SigmoidUnit{activation});
    case Activation::Family::kRelu:
      return use(Relu{});
    case Activation::Family::kSquaredRelu:
      return use(SquaredRelu{});
    case Activation::Family::kNone:
      break;
  }
  __builtin_unreachable();
}

}  // namespace sgmm

// The activation functions, each with its derivative.
#pragma once

#include "common/activation.h"
#include "common/casts.cuh"

namespace sgmm {

struct ValueAndSlope {
  float value;
  float slope;
};

constexpr float kMinusLog2E = -1.4426950408889634f;

// Computes x * sigmoid(z) and its derivative, from `exponent` = z * kMinusLog2E and `z_slope` =
// dz/dx.
__device__ inline ValueAndSlope weigh_by_sigmoid(float x, float exponent, float z_slope) {
  float power, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1.f + power));
  const float value = x * sigmoid;
  // This is 1 - sigmoid, in whichever form neither cancels nor multiplies by an infinite power.
  const float complement = power < 1.f ? power * sigmoid : 1.f - sigmoid;
  return {value, fmaf(value * complement, z_slope, sigmoid)};
}

// x * sigmoid(linear * x): SiLU and quick GeLU, in half the instructions of a `CubicSwish`.
struct Swish {
  float linear;

  __device__ ValueAndSlope operator()(float x) const {
    return weigh_by_sigmoid(x, x * (linear * kMinusLog2E), linear);
  }
};

// x * sigmoid(linear * x + cubic * x^3) up to a limit: GeLU and clamped SiLU.
struct CubicSwish {
  const Activation& activation;

  __device__ ValueAndSlope operator()(float input) const {
    const float x = min_nan(input, activation.limit);
    // Far out the sigmoid is flat, and an infinite square would turn its zero slope into NaN.
    const float square = fminf(x * x, 1e30f);
    const ValueAndSlope point = weigh_by_sigmoid(
        x, x * fmaf(activation.cubic * kMinusLog2E, square, activation.linear * kMinusLog2E),
        fmaf(3.f * activation.cubic, square, activation.linear));
    return {point.value, input > activation.limit ? 0.f : point.slope};
  }
};

struct Relu {
  __device__ ValueAndSlope operator()(float x) const {
    return {max_nan(x, 0.f), x > 0.f ? 1.f : 0.f};
  }
};

struct SquaredRelu {
  __device__ ValueAndSlope operator()(float x) const {
    const float positive = max_nan(x, 0.f);
    return {positive * positive, 2.f * positive};
  }
};

// These give the factor that the up half of a GLU contributes. Only a `CubicSwish` clips it.
template <class Function>
__device__ ValueAndSlope clip_up(const Function&, float up) {
  return {up, 1.f};
}

__device__ inline ValueAndSlope clip_up(const CubicSwish& function, float up) {
  const Activation& activation = function.activation;
  return {max_nan(min_nan(up, activation.limit), -activation.limit) + activation.offset,
          fabsf(up) > activation.limit ? 0.f : 1.f};
}

// Calls `use` with the activation's function object. The family must not be kNone: a trap for that
// case would make the quantizers spill registers.
template <class Use>
__device__ void with_function(const Activation& activation, Use use) {
  switch (activation.family) {
    case Activation::Family::kSwish:
      return use(Swish{activation.linear});
    case Activation::Family::kSigmoid:
      return use(CubicSwish{activation});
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

#include <cmath>
#include <numbers>
#include <stdexcept>
#include <string>

#include "quantize/quantize.h"

namespace sgmm {

Activation activation_named(std::string_view name, bool gated, float limit, float alpha,
                            float offset) {
  using enum Activation::Family;
  constexpr double kGelu = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const std::pair<std::string_view, Activation> table[] = {
      {"", {kNone, false, 0, 0, INFINITY, 0}},
      {"gelu", {kSigmoid, gated, kGelu, kGelu * 0.044715, INFINITY, 0}},
      {"qgelu", {kSwish, gated, 1.702f, 0, INFINITY, 0}},
      {"silu", {kSwish, gated, 1, 0, INFINITY, 0}},
      {"clamped_silu", {kSigmoid, gated, alpha, 0, limit, offset}},
      {"relu", {kRelu, gated, 0, 0, INFINITY, 0}},
      {"srelu", {kSquaredRelu, gated, 0, 0, INFINITY, 0}},
  };
  for (const auto& [known, activation] : table) {
    if (known == name) return activation;
  }
  throw std::invalid_argument("unknown activation " + std::string(name));
}

}  // namespace sgmm

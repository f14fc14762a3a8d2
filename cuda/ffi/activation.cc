// Reads an activation from a call's attributes.
#include <cmath>
#include <numbers>

#include "common/errors.h"
#include "ffi/handlers.h"

namespace sgmm {
namespace {

// Programs exported by version 0.1.0 give a name in place of a family. This table never grows.
Activation read_named_activation(const Call& call) {
  using enum Activation::Family;
  constexpr double kGelu = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const bool gated = call.attribute<bool>("gated");
  const auto number = [&](std::string_view name) { return call.attribute<float>(name); };
  const std::pair<std::string_view, Activation> table[] = {
      {"", {kNone, false, 0, 0, INFINITY, 0}},
      {"gelu", {kSigmoid, gated, kGelu, kGelu * 0.044715, INFINITY, 0}},
      {"qgelu", {kSwish, gated, 1.702f, 0, INFINITY, 0}},
      {"silu", {kSwish, gated, 1, 0, INFINITY, 0}},
      {"clamped_silu", {kSigmoid, gated, number("alpha"), 0, number("limit"), number("offset")}},
      {"relu", {kRelu, gated, 0, 0, INFINITY, 0}},
      {"srelu", {kSquaredRelu, gated, 0, 0, INFINITY, 0}},
  };
  for (const auto& [name, activation] : table) {
    if (name == call.attribute<std::string_view>("activation")) return activation;
  }
  Call::refuse("attribute", "activation", "has an unknown value");
}

}  // namespace

Activation read_activation(const Call& call) {
  if (!call.has_attribute("family")) return read_named_activation(call);
  const Activation activation{call.choice<Activation::Family>(
                                  "family", {"none", "swish", "sigmoid", "relu", "squared_relu"}),
                              call.attribute<bool>("gated"),
                              call.attribute<float>("linear"),
                              call.attribute<float>("cubic"),
                              call.attribute<float>("limit"),
                              call.attribute<float>("offset")};
  require(!activation.gated || activation.family != Activation::Family::kNone,
          "'gated' needs a family of activations");
  return activation;
}

}  // namespace sgmm

// An activation function, as a family and its constants.
#pragma once

#include <cstdint>

namespace sgmm {

struct Activation {
  enum class Family : int32_t { kNone, kSwish, kSigmoid, kRelu, kSquaredRelu };

  Family family;
  // A gated activation (a GLU) has two inputs, and gives function(gate) * up.
  bool gated;
  float linear, cubic;  // the sigmoid's argument is linear * x + cubic * x^3
  float limit, offset;  // the gate is capped at limit; up is clipped to it, and then offset
};

}  // namespace sgmm

// Reads an activation from a call's attributes.
#include "common/errors.h"
#include "ffi/handlers.h"

namespace sgmm {

Activation read_activation(const Call& call) {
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

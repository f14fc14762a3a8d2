#include "ffi/operands.h"

#include <bit>

#include "common/errors.h"
#include "ffi/swizzled.h"

namespace sgmm {
namespace {

using enum DType;

BlockScales read_scales(const Call& call, const std::string& side, const Operand& operand) {
  if (operand.layout == Layout::kSwizzled) return read_swizzled_scales(call, side, operand);
  const Buffer* buffer = call.find(side + "_scale");
  if (!buffer) return {};
  const int block_rows = call.attribute<int32_t>(side + "_block_rows");
  const int block_k = call.attribute<int32_t>(side + "_block_k");
  require(bits_of(operand.dtype) <= 8, "only FP8 and FP4 operands have block scales");
  for (const int extent : {block_rows, block_k / 16}) {
    require(extent > 0 && extent <= (1 << 16) && std::has_single_bit(unsigned(extent)) &&
                block_k % 16 == 0,
            "a block's sides must be powers of two, and at least 16 along K");
  }
  // The attributes and the array follow the operand's axes as they lie in memory.
  const bool is_transposed = operand.layout == Layout::kMnMajor;
  BlockScales scales = is_transposed ? block_scales_of(operand, buffer->dtype, block_k, block_rows)
                                     : block_scales_of(operand, buffer->dtype, block_rows, block_k);
  const int outer = is_transposed ? scales.cols : scales.rows;
  const int inner = is_transposed ? scales.rows : scales.cols;
  scales.values =
      buffer->expect({kF32, kBF16, kF16, kE8M0, kE4M3}, {operand.batch, outer, inner}).data;
  return scales;
}

}  // namespace

Layout layout_named(std::string_view name) {
  if (name == "K_MAJOR") return Layout::kKMajor;
  if (name == "MN_MAJOR") return Layout::kMnMajor;
  if (name == "TILED") return Layout::kTiled;
  if (name == "SWIZZLED") return Layout::kSwizzled;
  Call::refuse("layout", name, "is not known");
}

Operand read_operand(const Call& call, const std::string& side, Halves halves) {
  const Buffer& data =
      call.get(side).expect({kF32, kBF16, kF16, kE4M3, kE5M2, kE2M1, kS4}, {-1, -1, -1});
  Operand operand{data.data,
                  data.dtype,
                  layout_named(call.attribute<std::string_view>(side + "_layout")),
                  data.shape[0],
                  data.shape[1],
                  data.shape[2]};
  if (call.has_attribute(side + "_planes")) {
    operand.planes = call.attribute<int32_t>(side + "_planes");
    require(operand.planes > 1 && operand.planes <= 3 && operand.batch % operand.planes == 0 &&
                data.dtype == kBF16 && halves == Halves::kNone,
            "planes are two or three whole bfloat16 operands");
    operand.batch /= operand.planes;
    require(int64_t{operand.planes} * operand.rows <= kLongestAxis,
            "the planes have too many rows");
  }
  require(data.shape[2] % std::max(8, 128 / bits_of(data.dtype)) == 0,
          "an operand's last axis must be a multiple of 8 elements and of 16 bytes");
  if (operand.layout == Layout::kMnMajor) {
    require(bits_of(data.dtype) >= 16 || side == "b",
            "only plain operands and weights can have their contracted axis first");
    std::swap(operand.rows, operand.k);
  }
  if (halves == Halves::kBAlongN || halves == Halves::kBAlongK) {
    int& halved = halves == Halves::kBAlongN ? operand.rows : operand.k;
    require(halved % (data.dtype == kE2M1 ? 32 : 128) == 0 && halved <= kLongestAxis / 2,
            "each half of 'b' must be a multiple of 128 long, or in FP4 of 32");
    halved *= 2;
  }
  operand.scales = read_scales(call, side, operand);
  return operand;
}

GroupVector read_group_vector(const Buffer* buffer, int groups, int rows) {
  if (!buffer) return {};
  const std::vector<int>& shape = buffer->expect({kF32}, {-1, -1}).shape;
  buffer->expect({kF32}, {shape[0] == 1 ? 1 : groups, shape[1] == 1 ? 1 : rows});
  return {buffer->as<float>(), shape[0] == 1 ? 0 : shape[1], shape[1] == 1 ? 0 : 1};
}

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

#include "ffi/swizzled.h"

#include "gemm/sm100/sm100.h"

namespace sgmm {

using enum DType;

BlockScales read_swizzled_scales(const Call& call, const std::string& side,
                                 const Operand& operand) {
  require(side == "a" || side == "b", "only the operands of a GEMM can be SWIZZLED");
  const Buffer& buffer = call.get(side + "_scale");
  const bool has_ragged_rows = side == "a" && call.attribute<std::string_view>("grouping") == "m";
  const int64_t atom_rows = sm100::atom_rows_of(operand, has_ragged_rows, call.bounds(0).groups);
  BlockScales scales = block_scales_of(operand, buffer.dtype, 1, sm100::native_block(buffer.dtype));
  const int atoms = atoms_along(operand.k, scales.block_k);
  scales.values = buffer.expect({kE8M0, kE4M3}, {1, atom_rows, atoms, kAtomBytes}).data;
  return scales;
}

Output read_swizzled_output(const Call& call, const Quantization& job, Axis axis) {
  const std::string name = axis == kRowwise ? "rowwise" : "columnwise";
  const Buffer* data = call.find(name);
  if (!data) return {};
  require(
      sm100::is_built_for(capability_of(current_device())),
      "this program was made for Blackwell's own kernels, which need a build with SGMM_BLACKWELL");
  require(job.bounds.spans && job.source.dtype == kBF16 && !call.find("plain") &&
              !call.attribute<bool>("zero_padding"),
          "swizzled results come from a ragged bfloat16 matrix, and leave dead rows undefined");
  const int64_t rows = axis == kRowwise ? job.bounds.rows : job.cols;
  const int64_t length = axis == kRowwise ? job.cols : int64_t{job.tiles()} * kTile;
  data->expect({kE4M3, axis == kRowwise ? kE2M1 : kE4M3}, {rows, length});
  const int block = call.attribute<int32_t>(name + "_block");
  const bool is_nvfp4 = data->dtype == kE2M1 && block == 16;
  require(is_nvfp4 || block == 32 || (data->dtype == kE4M3 && block == kTile),
          "the elements and block of a swizzled result make no known recipe");
  const int atom_rows = axis == kRowwise ? job.tiles() : ceil_div(job.cols, kAtomRows);
  const Buffer& scales = call.get(name + "_scale");
  scales.expect({is_nvfp4 ? kE4M3 : kE8M0},
                {atom_rows, atoms_along(length, std::min(block, 32)), kAtomBytes});
  Output output{.data = data->data,
                .element = data->dtype,
                .rule = is_nvfp4 ? Rule::kTwoLevel : Rule::kPowerOfTwo,
                .pitch = int(length),
                .scales = scales.data,
                .scale_dtype = scales.dtype,
                .block = block};
  if (is_nvfp4) {
    const int groups = job.bounds.groups;
    output.group_scale = call.get(name + "_group_scale").expect({kF32}, {groups}).as<float>();
    output.group_scale_count = groups;
  }
  return output;
}

}  // namespace sgmm

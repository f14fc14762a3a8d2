#include <bit>

#include "common/launch.h"
#include "ffi/handlers.h"

namespace sgmm {
namespace {

using enum DType;

struct KernelEntry {
  std::string_view name;
  void (*launch)(const Product&, cudaStream_t);
};

// In the order of `Kernel`.
constexpr KernelEntry kKernels[] = {{"hopper_fp8_decode", launch_hopper_fp8_decoding},
                                    {"hopper_fp8", launch_hopper_fp8},
                                    {"hopper_16bit", launch_hopper_16bit},
                                    {"hopper_fp4_decode", launch_hopper_fp4_decoding},
                                    {"hopper_widening", launch_hopper_widening},
                                    {"portable", launch_portable}};

LineValues read_lines(const Buffer* buffer, int groups, int lines) {
  if (!buffer) return {};
  const std::vector<int>& shape = buffer->expect({kF32}, {-1, -1}).shape;
  buffer->expect({kF32}, {shape[0] == 1 ? 1 : groups, shape[1] == 1 ? 1 : lines});
  return {buffer->as<float>(), shape[0] == 1 ? 0 : shape[1], shape[1] == 1 ? 0 : 1};
}

BlockScales read_scales(const Call& call, const std::string& side, const Operand& operand) {
  const Buffer* buffer = call.find(side + "_scale");
  if (!buffer) return {};
  const int block_rows = call.attribute<int32_t>(side + "_block_rows");
  const int block_depth = call.attribute<int32_t>(side + "_block_depth");
  require(bits_of(operand.dtype) <= 8, "only FP8 and FP4 operands have block scales");
  for (const int extent : {block_rows, block_depth / 16}) {
    require(extent > 0 && extent <= (1 << 16) && std::has_single_bit(unsigned(extent)) &&
                block_depth % 16 == 0,
            "a block's sides must be powers of two, and its depth at least 16");
  }
  const int rows = ceil_div(operand.rows, block_rows), cols = ceil_div(operand.depth, block_depth);
  buffer->expect({kF32, kE8M0, kE4M3}, {operand.members, rows, cols});
  return {buffer->data, buffer->dtype, block_rows, block_depth, rows, cols};
}

Operand read_operand(const Call& call, const std::string& side) {
  const Buffer& data =
      call.get(side).expect({kF32, kBF16, kF16, kE4M3, kE5M2, kE2M1}, {-1, -1, -1});
  Operand operand{data.data,
                  data.dtype,
                  call.choice<Layout>(side + "_layout", {"K_LAST", "K_FIRST", "TILED"}),
                  data.shape[0],
                  data.shape[1],
                  data.shape[2]};
  require(data.shape[2] % std::max(8, 128 / bits_of(data.dtype)) == 0,
          "an operand's last axis must be a multiple of 8 elements and of 16 bytes");
  if (operand.layout == Layout::kKFirst) {
    require(bits_of(data.dtype) >= 16, "only plain operands can have their contracted axis first");
    std::swap(operand.rows, operand.depth);
  }
  operand.scales = read_scales(call, side, operand);
  return operand;
}

Bounds check_ragged_rows(const Call& call, const Operand& a, const Operand& b) {
  const Bounds bounds = call.bounds(a.rows);
  require(a.layout == Layout::kKLast && a.members == 1, "'a' must be one K_LAST matrix");
  require(b.layout != Layout::kTiled && b.members == bounds.groups,
          "'b' must have one matrix for each group");
  require(a.depth == b.depth, "the contracted axes of 'a' and 'b' must be equally long");
  return bounds;
}

// Tiles do not say how many rows they were made from, but they do limit it.
Bounds check_ragged_contraction(const Call& call, const Operand& a, const Operand& b) {
  const int groups = call.bounds(0).groups;
  const Bounds bounds =
      call.bounds(a.layout == Layout::kKFirst   ? a.depth
                  : b.layout == Layout::kKFirst ? b.depth
                                                : (int64_t{a.members} - groups + 1) * kTile - 1);
  for (const Operand* operand : {&a, &b}) {
    require(operand->layout == Layout::kTiled
                ? operand->members == bounds.tiles() && operand->depth == kTile
                : operand->layout == Layout::kKFirst && operand->members == 1 &&
                      operand->depth == bounds.rows,
            "'a' and 'b' must be TILED or K_FIRST, over the same ragged axis");
  }
  require(int64_t{groups} * a.rows <= kLongestAxis, "the result has too many rows");
  return bounds;
}

}  // namespace

std::string_view name_of(Kernel kernel) { return kKernels[static_cast<int>(kernel)].name; }

std::string_view run_product(const Call& call, cudaStream_t stream) {
  Product product{call.choice<Ragged>("ragged", {"rows", "contraction"}), read_operand(call, "a"),
                  read_operand(call, "b")};
  Operand &a = product.a, &b = product.b;
  product.bounds = product.ragged == Ragged::kRows ? check_ragged_rows(call, a, b)
                                                   : check_ragged_contraction(call, a, b);
  a.factor = read_lines(call.find("a_factor"), product.bounds.groups, a.rows);
  b.factor = read_lines(call.find("b_factor"), product.bounds.groups, b.rows);
  product.bias = read_lines(call.find("bias"), product.bounds.groups, b.rows);
  product.out_pitch = ceil_div(b.rows, 8) * 8;
  const Buffer& out =
      call.get("out").expect({kF32, kBF16, kF16}, {product.out_rows(), product.out_pitch});
  product.out = out.data;
  product.out_dtype = out.dtype;
  const Buffer& scratch = call.get("scratch").expect({kS32}, {-1});
  product.scratch = scratch.as<int>();
  product.scratch_words = scratch.shape[0];
  product.fast_accum = call.attribute<bool>("fast_accum");
  product.full_precision = call.attribute<bool>("full_precision");
  product.define_dead = call.attribute<bool>("define_dead");
  const Kernel kernel = call.attribute<bool>("portable")
                            ? Kernel::kPortable
                            : choose_kernel(product, capability_of(current_device()));
  kKernels[static_cast<int>(kernel)].launch(product, stream);
  return name_of(kernel);
}

}  // namespace sgmm

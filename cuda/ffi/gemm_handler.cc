#include <optional>

#include "ffi/handlers.h"
#include "gemm/registry.h"
#include "gemm/sm100/sm100.h"

namespace sgmm {
namespace {

using enum DType;

Bounds check_m_grouped(const Call& call, const Operand& a, const Operand& b) {
  const Bounds bounds = call.bounds(a.rows);
  require((a.layout == Layout::kKMajor || a.layout == Layout::kSwizzled) && a.batch == 1,
          "'a' must be one K_MAJOR or SWIZZLED matrix");
  require(b.layout != Layout::kTiled && b.batch == bounds.groups,
          "'b' must have one matrix for each group");
  require(a.k == b.k, "the contracted axes of 'a' and 'b' must be equally long");
  return bounds;
}

// A tiled operand does not record the length of its ragged axis. If both are tiled, this takes the
// longest axis that has their number of tiles.
Bounds check_k_grouped(const Call& call, const Operand& a, const Operand& b) {
  require(!is_transposed(b), "a quantized 'b' must be TILED");
  const int groups = call.bounds(0).groups;
  const int64_t tiles = a.layout == Layout::kSwizzled ? a.k / kTile : a.batch;
  const Bounds bounds =
      call.bounds(a.layout == Layout::kMnMajor   ? a.k
                  : b.layout == Layout::kMnMajor ? b.k
                                                 : (tiles - groups + 1) * kTile - 1);
  for (const Operand* operand : {&a, &b}) {
    require(operand->layout == Layout::kTiled
                ? operand->batch == bounds.tiles() && operand->k == kTile
            : operand->layout == Layout::kSwizzled
                ? operand->batch == 1 && operand->k == int64_t{bounds.tiles()} * kTile
                : operand->layout == Layout::kMnMajor && operand->batch == 1 &&
                      operand->k == bounds.rows,
            "'a' and 'b' must be TILED, SWIZZLED or MN_MAJOR, over the same ragged axis");
  }
  require(int64_t{groups} * a.rows <= kLongestAxis, "the result has too many rows");
  return bounds;
}

// With a gather, the operand's ragged axis is as long as the indices.
void read_gather(const Buffer* indices, Grouping grouping, Operand& operand) {
  if (!indices) return;
  require(operand.planes == 1 && (grouping == Grouping::kM || operand.layout == Layout::kMnMajor),
          "an operand in planes or tiles cannot be gathered");
  int& length = grouping == Grouping::kM ? operand.rows : operand.k;
  require(length > 0, "there must be tokens to gather");
  operand.gather = {indices->expect({kS32}, {-1}).as<int>(), length};
  length = indices->shape[0];
  if (grouping == Grouping::kM) operand.scales.rows = length;
}

// The group scales of transposed weights follow the stored rows, and so vary along K if at all.
void read_group_scales(const Call& call, Gemm& gemm) {
  const int groups = gemm.bounds.groups;
  const bool along_k = is_transposed(gemm.b);
  gemm.a.group_scale = read_group_vector(call.find("a_group_scale"), groups, gemm.a.rows);
  const GroupVector of_b =
      read_group_vector(call.find("b_group_scale"), groups, along_k ? gemm.b.k : gemm.b.rows);
  (along_k && of_b.row_stride ? gemm.k_scale : gemm.b.group_scale) = of_b;
}

LowRank read_low_rank(const Call& call, const Gemm& gemm) {
  const Buffer* u = call.find("u");
  if (!u) return {};
  const int rank = u->expect({kBF16}, {gemm.a.rows, -1}).shape[1];
  require(gemm.grouping == Grouping::kM && rank > 0 && rank % 8 == 0,
          "'u' needs an M-grouped GEMM, and a rank that is a multiple of 8");
  require(!gemm.a.group_scale.values && !gemm.b.group_scale.values,
          "group scales would multiply the product of 'u' and 'v' too");
  return {u->data, call.get("v").expect({kBF16}, {gemm.b.batch, gemm.b.rows, rank}).data, rank};
}

Hidden read_hidden(const Call& call, const Gemm& gemm) {
  const Buffer* data = call.find("hidden");
  if (!data) return {};
  Hidden hidden{read_activation(call)};
  const int halves = hidden.activation.gated ? 2 : 1, cols = gemm.b.rows / halves;
  require(hidden.present() && gemm.grouping == Grouping::kM && gemm.b.rows % (32 * halves) == 0 &&
              !gemm.zero_padding && !gemm.accumulate,
          "'hidden' needs an activation whose width is a multiple of 32, and leaves dead rows "
          "undefined");
  hidden.data = data->expect({kE4M3}, {gemm.a.rows, cols}).as<uint8_t>();
  hidden.scales =
      call.get("hidden_scale").expect({kF32}, {gemm.a.rows, ceil_div(cols, 128)}).as<uint32_t>();
  return hidden;
}

bool is_blockwise_or_absent(const LocalOutput& output) {
  return !output.data || (output.block == kTile && !output.is_upcast());
}

// A call with the buffer "x" fuses the activation's backward pass, with the GEMM's result as `dh`.
std::optional<HiddenGradient> read_dact(const Call& call, const Gemm& gemm) {
  if (!call.find("x")) return {};
  const HiddenGradient job = read_hidden_gradient(call);
  require(job.bounds.rows == gemm.a.rows && job.cols == gemm.b.rows &&
              job.activation.family != Activation::Family::kNone,
          "'x' must be a preactivation whose hidden rows have the shape of the result");
  require(!gemm.bias.values && !gemm.a.group_scale.values && !gemm.b.group_scale.values &&
              !gemm.accumulate && !gemm.zero_padding && !job.dbias,
          "with 'x', nothing else applies to the result, and dead rows stay undefined");
  require(job.router_weights, "with 'x', the call needs 'router_weights'");
  require(!job.results[0].rowwise.data == !job.results[1].rowwise.data || !job.activation.gated,
          "with 'x', both halves of the gradient must be rowwise, or neither");
  for (const HiddenGradient::Result& result : job.results) {
    const bool blockwise = !result.plain && is_blockwise_or_absent(result.rowwise) &&
                           is_blockwise_or_absent(result.columnwise);
    require(is_fp8(gemm.a.dtype) ? blockwise : !result.rowwise.data && !result.columnwise.data,
            "with 'x', every result must have the format of 'a'");
  }
  return job;
}

// Reads the result's buffer, or both if it is split in halves.
void read_out(const Call& call, Gemm& gemm) {
  const bool out_in_halves = gemm.halves == Halves::kOut;
  require(!out_in_halves || gemm.b.rows % 256 == 0,
          "each half of 'out' must be a multiple of 128 wide");
  require(gemm.halves == Halves::kNone || out_in_halves == (gemm.grouping == Grouping::kK),
          "only weights and their gradient can lie in halves");
  gemm.out_pitch = out_in_halves ? gemm.b.rows / 2 : ceil_div(gemm.b.rows, 8) * 8;
  gemm.out_dtype = kBF16;  // what a preactivation that is not stored is rounded to
  if (gemm.dact || (gemm.hidden.present() && !call.find("out"))) return;
  const Buffer& out =
      call.get("out").expect({kF32, kBF16, kF16}, {gemm.out_rows(), gemm.out_pitch});
  gemm.out = out.data;
  gemm.out_dtype = out.dtype;
  if (out_in_halves)
    gemm.second_half =
        call.get("out_second").expect({out.dtype}, {out.shape[0], out.shape[1]}).data;
}

// A call may ask for the kernels of an earlier GPU, which this one can run too, or for those of
// Blackwell, if the build has them for this GPU.
int assumed_capability(const Call& call) {
  const int actual = capability_of(current_device());
  // Without its own kernels, Blackwell has those of Ampere.
  const bool lacks_own = runs_on(Target::kBlackwell, actual) && !sm100::is_built_for(actual);
  if (!call.has_attribute("capability")) return lacks_own ? 80 : actual;
  const int assumed = call.attribute<int32_t>("capability");
  require(runs_on(Target::kBlackwell, assumed) ? sm100::is_built_for(actual)
                                               : assumed < 90 && assumed <= actual,
          "this GPU cannot run the kernels of 'capability'");
  return assumed;
}

}  // namespace

Halves halves_named(std::string_view name) {
  if (name.empty()) return Halves::kNone;
  if (name == "b_along_n") return Halves::kBAlongN;
  if (name == "b_along_k") return Halves::kBAlongK;
  if (name == "out") return Halves::kOut;
  Call::refuse("attribute", "halves", "has an unknown value");
}

std::string_view run_gemm(const Call& call, cudaStream_t stream) {
  const Halves halves =
      halves_named(call.has_attribute("halves") ? call.attribute<std::string_view>("halves") : "");
  Gemm gemm{call.choice<Grouping>("grouping", {"m", "k"}), read_operand(call, "a"),
            read_operand(call, "b", halves)};
  gemm.halves = halves;
  if (halves == Halves::kBAlongN || halves == Halves::kBAlongK) {
    const Buffer& first = call.get("b");
    gemm.second_half = call.get("b_second")
                           .expect({first.dtype}, {first.shape[0], first.shape[1], first.shape[2]})
                           .data;
  }
  Operand &a = gemm.a, &b = gemm.b;
  read_gather(call.find("a_gather"), gemm.grouping, a);
  if (gemm.grouping == Grouping::kK) read_gather(call.find("b_gather"), gemm.grouping, b);
  gemm.bounds =
      gemm.grouping == Grouping::kM ? check_m_grouped(call, a, b) : check_k_grouped(call, a, b);
  read_group_scales(call, gemm);
  gemm.low_rank = read_low_rank(call, gemm);
  gemm.bias = read_group_vector(call.find("bias"), gemm.bounds.groups, b.rows);
  const Buffer& scratch = call.get("scratch").expect({kS32}, {-1});
  gemm.scratch = scratch.as<int>();
  gemm.fast_accum = call.attribute<bool>("fast_accum");
  gemm.full_precision = call.attribute<bool>("full_precision");
  gemm.plane_pairs = plane_pairs_of(a, b, gemm.full_precision);
  gemm.zero_padding = call.attribute<bool>("zero_padding");
  const Buffer* add_to = call.find("add_to");
  gemm.accumulate = add_to;
  const std::optional<HiddenGradient> dact = read_dact(call, gemm);
  if (dact) gemm.dact = &*dact;
  if (!dact) gemm.hidden = read_hidden(call, gemm);
  read_out(call, gemm);
  if (add_to) {
    add_to->expect({gemm.out_dtype}, {gemm.out_rows(), gemm.out_pitch});
    require(!gemm.zero_padding && halves != Halves::kOut,
            "'add_to' is one array, whose dead rows stay as they are");
    // XLA aliases the two, unless one is a slice that had to be aligned.
    if (add_to->data != gemm.out) {
      const size_t bytes = bytes_of(gemm.out_dtype, int64_t{gemm.out_rows()} * gemm.out_pitch);
      check_cuda(cudaMemcpyAsync(gemm.out, add_to->data, bytes, cudaMemcpyDeviceToDevice, stream),
                 "copying 'add_to'");
    }
  }
  const Kernel* kernel = select_kernel(
      gemm, assumed_capability(call), call.attribute<std::string_view>("kernel"), scratch.shape[0]);
  require(kernel,
          "no kernel, or not the one that was named, can serve this GEMM with this 'scratch' on "
          "this GPU");
  call.require_all_read();
  kernel->launch(gemm, stream);
  return kernel->name;
}

}  // namespace sgmm

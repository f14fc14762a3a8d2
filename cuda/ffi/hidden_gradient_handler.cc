// The handler of the backward pass between a routed layer's projections.
#include "common/errors.h"
#include "ffi/handlers.h"

namespace sgmm {
namespace {

using enum DType;
using Result = HiddenGradient::Result;

// Reads an E4M3 or upcast result with `cols` columns. The dtype of any scales tells the block.
LocalOutput read_local(const Call& call, const std::string& name, const Bounds& bounds, int cols,
                       Axis axis) {
  const Buffer* data = call.find(name);
  if (!data) return {};
  const int batch = axis == kRowwise ? 1 : bounds.tiles();
  const int rows = axis == kRowwise ? bounds.rows : cols, length = axis == kRowwise ? cols : kTile;
  data->expect({kE4M3, kBF16}, {batch, rows, length});
  if (data->dtype == kBF16)
    return {data->as<uint8_t>(), nullptr, cols, read_upcast_block(call, name, axis)};
  const Buffer& scales = call.get(name + "_scale");
  const int block = scales.dtype == kF32 ? kTile : 32;
  scales.expect({kF32, kE8M0}, {batch, rows, ceil_div(length, block)});
  return {data->as<uint8_t>(), scales.data, cols, block};
}

Result read_result(const Call& call, const HiddenGradient& job, const std::string& name, int cols) {
  return {call.optional(name, {job.dtype}, {job.bounds.rows, cols}), cols,
          name == "hidden" ? LocalOutput{}
                           : read_local(call, name + "_rowwise", job.bounds, cols, kRowwise),
          read_local(call, name + "_columnwise", job.bounds, cols, kColumnwise)};
}

// Where gate and up are joined in one array, so are their gradients. This gives the up half's part.
Result second_half_of(Result result, const HiddenGradient& job) {
  const auto skip = [](LocalOutput& output, int64_t elements) {
    if (!output.data) return;
    require(elements % output.block == 0, "the halves of a joined gradient must hold whole blocks");
    output.data += output.is_upcast() ? 2 * elements : elements;
    if (output.is_upcast()) return;
    output.scales = static_cast<uint8_t*>(output.scales) +
                    elements / output.block * (output.block == kTile ? 4 : 1);
  };
  if (result.plain)
    result.plain = static_cast<uint8_t*>(result.plain) + bytes_of(job.dtype, job.cols);
  skip(result.rowwise, job.cols);
  skip(result.columnwise, int64_t{job.cols} * kTile);
  return result;
}

}  // namespace

HiddenGradient read_hidden_gradient(const Call& call) {
  using enum HiddenGradient::Value;
  const Buffer& x = call.get("x").expect({kF32, kBF16, kF16}, {-1, -1});
  const Buffer* up = call.find("up");
  HiddenGradient job{
      x.data, nullptr, x.dtype, x.shape[1], read_activation(call), call.bounds(x.shape[0])};
  require(!up || job.activation.gated, "'up' needs a gated activation");
  const bool joined = job.activation.gated && !up;
  const int rows = x.shape[0];
  require(x.shape[1] % (joined ? 32 : 16) == 0, "each half of 'x' must be a multiple of 16 wide");
  job.cols = joined ? x.shape[1] / 2 : x.shape[1];
  if (up) job.up = up->expect({x.dtype}, {rows, job.cols}).data;
  if (joined) job.up = x.as<uint8_t>() + bytes_of(x.dtype, job.cols);
  if (const Buffer* router_weights = call.find("router_weights")) {
    job.router_weights = router_weights->expect({kF32}, {rows}).as<float>();
    job.router_weight_grads = call.get("router_weight_grads")
                                  .expect({kF32}, {rows, ceil_div(job.cols, kTile)})
                                  .as<float>();
  }
  job.weigh_hidden = call.attribute<bool>("weigh_hidden");
  job.results[kGateGradient] = read_result(call, job, "dx", x.shape[1]);
  if (up) job.results[kUpGradient] = read_result(call, job, "dup", job.cols);
  if (joined) job.results[kUpGradient] = second_half_of(job.results[kGateGradient], job);
  const LocalOutput &of_gate = job.results[kGateGradient].rowwise,
                    &of_up = job.results[kUpGradient].rowwise;
  require(!of_up.data || (of_up.block == of_gate.block && of_up.is_upcast() == of_gate.is_upcast()),
          "both halves of the gradient must have the same rowwise format");
  job.results[kHidden] = read_result(call, job, "hidden", job.cols);
  if (const Buffer* dbias = call.find("dbias")) {
    job.dbias = dbias->expect({kF32}, {job.bounds.groups, job.bias_cols()}).as<float>();
    job.tile_sums =
        call.get("tile_sums").expect({kF32}, {job.bounds.tiles(), job.bias_cols()}).as<float>();
  }
  return job;
}

std::string_view run_hidden_gradient(const Call& call, cudaStream_t stream) {
  HiddenGradient job = read_hidden_gradient(call);
  job.dh = call.get("dh").expect({unweighted_dtype(job.dtype)}, {job.bounds.rows, job.cols}).data;
  call.require_all_read();
  launch_hidden_gradient(job, stream);
  return "hidden_gradient";
}

}  // namespace sgmm

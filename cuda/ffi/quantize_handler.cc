#include <climits>
#include <utility>

#include "common/errors.h"
#include "ffi/handlers.h"
#include "ffi/swizzled.h"
#include "quantize/quantize.h"

namespace sgmm {
namespace {

using enum DType;

// Reads what is to be quantized, and sets `cols` to its width.
Source read_source(const Call& call, const Buffer& x, int& cols) {
  Source source{x.data, nullptr, nullptr, x.dtype, read_activation(call), x.shape[2]};
  const Buffer *up = call.find("up"), *dy = call.find("dy");
  const bool halved = source.activation.gated && !up;
  require(!up || source.activation.gated, "'up' needs a gated activation");
  require(!dy || source.activation.family != Activation::Family::kNone, "'dy' needs an activation");
  const int width = halved ? x.shape[2] / 2 : x.shape[2];
  require(x.shape[2] % (halved ? 16 : 8) == 0, "each half of 'x' must be a multiple of 8 wide");
  if (up) source.up = up->expect({x.dtype}, {x.shape[0], x.shape[1], width}).data;
  if (halved) source.up = x.as<uint8_t>() + bytes_of(x.dtype, width);
  if (dy) source.dy = dy->expect({x.dtype}, {x.shape[0], x.shape[1], width}).data;
  source.dy_pitch = width;
  source.up_from = halved ? width : call.attribute<bool>("for_up") ? 0 : INT_MAX;
  cols = dy ? x.shape[2] : width;
  require(cols % 16 == 0, "the value to quantize must be a multiple of 16 wide");
  return source;
}

// Whether the output is that of a recipe which quantize/outputs.cuh implements.
bool is_known(const Output& output) {
  const bool fp8 = is_fp8(output.element), blocks = output.scales && !output.square;
  if (output.element == kBF16)
    return output.rule == Rule::kPowerOfTwo && !output.scales && !output.group_scale;
  switch (output.rule) {
    case Rule::kPowerOfTwo:
      return !output.group_scale && output.scales &&
             (output.scale_dtype == kF32
                  ? fp8 && output.block == 128
                  : blocks && output.scale_dtype == kE8M0 && output.block == 32);
    case Rule::kAmax:
      return fp8 && output.group_scale && !output.scales;
    case Rule::kTwoLevel:
      return output.element == kE2M1 && blocks && output.scale_dtype == kE4M3 &&
             output.block == 16 && output.group_scale && !output.group_scale_per_row;
  }
  return false;
}

// Reads one quantized result of shape [batch, out_rows, length]. If each row has a group scale,
// those are [scaled_groups, out_rows].
Output read_output(const Call& call, const std::string& axis, int groups, int batch,
                   int scaled_groups, int out_rows, int length) {
  const Buffer* data = call.find(axis);
  if (!data) return {};
  const int pitch = ceil_div(length, 16) * 16;
  data->expect({kE4M3, kE5M2, kE2M1, kBF16}, {batch, out_rows, pitch});
  Output output{data->data, data->dtype,
                call.choice<Rule>(axis + "_rule", {"power_of_two", "amax", "two_level"}), pitch};
  if (output.element == kBF16)
    output.block = read_upcast_block(call, axis, axis == "rowwise" ? kRowwise : kColumnwise);
  if (const Buffer* scales = call.find(axis + "_scale")) {
    output.block = call.attribute<int32_t>(axis + "_block");
    output.square = call.attribute<bool>(axis + "_square");
    require(output.block > 0 && output.block <= kTile, "a block holds 1 to 128 elements of a row");
    output.scale_pitch = ceil_div(length, output.block);
    scales->expect(
        {kF32, kE8M0, kE4M3},
        {batch, output.square ? ceil_div(out_rows, kTile) : out_rows, output.scale_pitch});
    output.scales = scales->data;
    output.scale_dtype = scales->dtype;
  }
  if (const Buffer* scales = call.find(axis + "_row_scale")) {
    output.group_scale = scales->expect({kF32}, {scaled_groups, out_rows, 1}).as<float>();
    output.group_scale_per_row = true;
    output.group_scale_count = int64_t{scaled_groups} * out_rows;
  } else if (const Buffer* scales = call.find(axis + "_group_scale")) {
    output.group_scale = scales->expect({kF32}, {groups}).as<float>();
    output.group_scale_count = groups;
  }
  require(is_known(output), "the elements, rule and scales of an output make no known recipe");
  return output;
}

// Divides the buffer "scratch", which a call has if an output takes its scales from amax values.
void read_scratch(const Call& call, Quantization& job) {
  const auto amax_words = [](const Output& output) {
    return output.rule == Rule::kAmax ? output.group_scale_count : 0;
  };
  const int64_t maxima = amax_words(job.outputs[kRowwise]) + amax_words(job.outputs[kColumnwise]);
  if (maxima == 0) return;
  const int64_t counters = 2 + 2 * job.items();
  job.scratch_words = counters + maxima;
  const int64_t words = job.scratch_words + job.source.gather.source_rows;
  job.counters = call.get("scratch").expect({kS32}, {words}).as<unsigned>();
  float* next = reinterpret_cast<float*>(job.counters + counters);
  for (Output& output : job.outputs) {
    if (amax_words(output)) output.amax = std::exchange(next, next + amax_words(output));
  }
  job.token_amax = next;
}

}  // namespace

int read_upcast_block(const Call& call, const std::string& name, Axis axis) {
  const int block = call.attribute<int32_t>(name + "_block");
  require(block == 32 || (block == kTile && axis == kRowwise),
          "upcast blocks hold 32 elements, or rowwise 128");
  return block;
}

std::string_view run_quantize(const Call& call, cudaStream_t stream) {
  const Buffer& x = call.get("x").expect({kF32, kBF16, kF16, kE4M3}, {-1, -1, -1});
  const Buffer* gather = call.find("gather");
  const int batch = x.shape[0], rows = gather ? gather->expect({kS32}, {-1}).shape[0] : x.shape[1];
  const bool ragged = call.find("bounds");
  require(!ragged || batch == 1, "'bounds' splits one matrix, not a stack");
  require(int64_t{batch} * rows <= kLongestAxis, "the stack has too many rows");
  Quantization job{};
  job.source = read_source(call, x, job.cols);
  if (gather) {
    require(ragged && job.source.activation.family == Activation::Family::kNone,
            "'gather' needs 'bounds', and takes no activation");
    job.source.gather = {gather->as<int>(), x.shape[1]};
    if (const Buffer* scatter = call.find("scatter")) {
      job.source.scatter = scatter->expect({kS32}, {x.shape[1], -1}).as<int>();
      job.source.rows_per_token = scatter->shape[1];
    }
    job.source.router_weights = call.optional<float>("weights", {kF32}, {rows});
  }
  if (x.dtype == kE4M3) {
    const Buffer& scales = call.get("x_scale");
    job.source.block = scales.dtype == kF32 ? kTile : 32;
    job.source.scales =
        scales.expect({kF32, kE8M0}, {x.shape[1], ceil_div(job.cols, job.source.block)}).data;
  }
  job.bounds = ragged ? call.bounds(rows) : Bounds{nullptr, batch, rows};
  const int groups = job.bounds.groups;
  if (call.has_attribute("swizzled")) {
    for (const Axis axis : {kRowwise, kColumnwise}) {
      job.outputs[axis] = read_swizzled_output(call, job, axis);
      job.swizzled |= job.outputs[axis].data != nullptr;
    }
  } else {
    job.outputs[0] = read_output(call, "rowwise", groups, batch, batch, rows, job.cols);
    job.outputs[1] = read_output(call, "columnwise", groups, ragged ? job.tiles() : batch, groups,
                                 job.cols, ragged ? kTile : rows);
  }
  require(!ragged || !job.outputs[0].square, "a square block would span groups");
  job.plain = call.optional("plain", {x.dtype}, {batch, rows, job.cols});
  if (const Buffer* dbias = call.find("dbias")) {
    job.dbias = dbias->expect({kF32}, {groups, job.cols}).as<float>();
    job.tile_sums = call.get("tile_sums").expect({kF32}, {job.tiles(), job.cols}).as<float>();
  }
  read_scratch(call, job);
  job.source.rounds_to_bf16 = call.attribute<bool>("rounds_to_bf16");
  require(!job.source.rounds_to_bf16 || (x.dtype == kF32 && !gather && !job.source.is_activated()),
          "only float32 that is neither gathered nor activated can be rounded as it is read");
  job.zero_padding = call.attribute<bool>("zero_padding");
  call.require_all_read();
  launch_quantize(job, stream);
  if (job.swizzled) return "quantize_swizzled";
  return gather ? "quantize_gathered" : "quantize";
}

std::string_view run_quantize_packed(const Call& call, cudaStream_t stream) {
  constexpr int kElements = kTile * kTile;
  const Buffer& x = call.get("x").expect({kF32, kBF16, kF16}, {-1, kElements});
  const Buffer& matrices = call.get("members").expect({kS32}, {-1, 3});
  PackedQuantization job{{x.data, nullptr, nullptr, x.dtype, read_activation(call)},
                         matrices.as<int3>(),
                         matrices.shape[0],
                         x.shape[0],
                         dtype_named(call.attribute<std::string_view>("element"))};
  require(job.tiles <= kLongestAxis / kTile, "'x' has too many tiles");
  require(!job.source.activation.gated, "packed members take no gated activation");
  require(is_fp8(job.element), "packed members are quantized to FP8");
  job.source.dy = call.optional("dy", {x.dtype}, {job.tiles, kElements});
  for (const int axis : {0, 1}) {
    const std::string name = axis == 0 ? "rowwise" : "columnwise";
    if (!call.find(name)) continue;
    job.data[axis] = call.get(name).expect({job.element}, {job.tiles, kElements}).as<uint8_t>();
    job.scales[axis] =
        call.get(name + "_scale").expect({kE8M0}, {job.tiles, kElements / 32}).as<uint8_t>();
  }
  job.swizzle = call.attribute<bool>("swizzle");
  call.require_all_read();
  launch_quantize_packed(job, stream);
  return "quantize_packed";
}

}  // namespace sgmm

// The handler of a whole layer on few tokens: two projections and, with ids, a combination. They
// are one call, since each kernel relies on what was launched just before it. The attribute
// "kernels" chooses the streaming GEMM, or Hopper's swapped GEMM or GEMV.
#include "common/errors.h"
#include "ffi/handlers.h"
#include "gemm/sm90/gemv/gemv.h"
#include "gemm/sm90/swapped/layer.h"
#include "gemm/stream/stream.h"
#include "routing/routing.h"

namespace sgmm {
namespace {

using enum DType;

WeightColumns read_weights(const Call& call, const std::string& name, const Operand& a) {
  WeightColumns weights{read_operand(call, name)};
  Operand& b = weights.b;
  require(b.layout != Layout::kTiled && b.k == a.k && can_stream(a, b),
          "a weight does not suit the rows that it multiplies");
  b.group_scale = read_group_vector(call.find(name + "_group_scale"), b.batch, b.rows);
  if (const Buffer* bias = call.find(name + "_bias")) {
    weights.bias = {bias->expect({kF32, kBF16, kF16}, {b.batch, b.rows}).data, bias->dtype, b.rows,
                    1};
  }
  return weights;
}

bool are_alike(const Operand& gate, const Operand& up) {
  const auto type = [](const Operand& b) {
    const BlockScales& scales = b.scales;
    return std::tuple(b.dtype, b.layout, b.batch, b.rows, scales.dtype, scales.block_rows,
                      scales.block_k);
  };
  return type(gate) == type(up);
}

Operand as_operand(const Buffer& matrix) {
  return {matrix.data, matrix.dtype, Layout::kKMajor, 1, matrix.shape[0], matrix.shape[1]};
}

// Reads all of the up projection but its result, which `write_to` adds.
StreamedGemm read_up(const Call& call) {
  StreamedGemm up{as_operand(call.get("x").expect({kBF16, kF16}, {-1, -1})),
                  call.attribute<int32_t>("token_block")};
  require(up.token_block == 0 || up.token_block == 32 || up.token_block == 128,
          "'token_block' must be 0, 32 or 128");
  up.activation = read_activation(call);
  auto& [first, second] = up.weights;
  first = second = read_weights(call, "w_in", up.a);
  up.cols = first.b.rows;
  if (call.find("w_up")) {
    second = read_weights(call, "w_up", up.a);
    require(up.activation.gated && are_alike(first.b, second.b),
            "'w_up' needs a gated activation, and the type of 'w_in'");
  } else if (up.activation.gated) {
    require(up.cols % 2 == 0, "a gated activation needs an even width");
    second.first_row = up.cols /= 2;
  }
  if (const Buffer* ids = call.find("ids")) {
    up.ids = ids->expect({kS32}, {up.a.rows, -1}).as<int>();
    up.rows_per_token = ids->shape[1];
    require(int64_t{up.a.rows} * up.rows_per_token <= kMaxStreamedChoices, "'ids' is too large");
    up.bounds = {nullptr, first.b.batch, up.a.rows * up.rows_per_token};
  } else {
    up.rows_per_token = 1;
    up.bounds = call.bounds(up.a.rows);
    require(up.bounds.groups == first.b.batch, "'w_in' must have one matrix for each group");
  }
  return up;
}

// `out` is null for rows that no buffer holds.
void write_to(StreamedGemm& gemm, const Buffer* out, DType dtype) {
  require(gemm.cols % 8 == 0, "each width must be a multiple of 8");
  require(!gemm.token_block || bits_of(gemm.weights[0].b.dtype) <= 8,
          "only tokens that meet quantized weights can be quantized");
  gemm.out = out ? out->expect({dtype}, {gemm.bounds.rows, gemm.cols}).data : nullptr;
  gemm.out_dtype = dtype;
  gemm.out_pitch = gemm.cols;
}

// Reads all of the down projection but its result.
StreamedGemm read_down(const Call& call, const StreamedGemm& up) {
  StreamedGemm down = up;
  down.a = {up.out, up.out_dtype, Layout::kKMajor, 1, up.bounds.rows, up.cols};
  down.weights[0] = down.weights[1] = read_weights(call, "w_out", down.a);
  require(down.weights[0].b.batch == up.bounds.groups, "'w_out' must have the experts of 'w_in'");
  down.activation = {};
  down.rows_per_token = 1;
  down.cols = down.weights[0].b.rows;
  down.zero_padding = !up.ids;
  down.chained = true;
  return down;
}

// Reads all of the combination but which rows it takes.
Combination read_combination(const Call& call, const StreamedGemm& up, const StreamedGemm& down) {
  const int tokens = up.a.rows, per_token = up.rows_per_token;
  const Buffer& out = call.get("out").expect({kF32, kBF16, kF16}, {tokens, down.cols});
  const Buffer* router_weights = call.find("router_weights");
  if (router_weights) router_weights->expect({kF32, kBF16, kF16}, {tokens, per_token});
  return {.rows = down.out,
          .dtype = down.out_dtype,
          .row_count = down.bounds.rows,
          .cols = down.cols,
          .router_weights = router_weights ? router_weights->data : nullptr,
          .router_weights_dtype = router_weights ? router_weights->dtype : kF32,
          .tokens = tokens,
          .per_token = per_token,
          .out = out.data,
          .out_dtype = out.dtype,
          .chained = true};
}

void run_gemvs(const Call& call, const StreamedGemm& up, StreamedGemm down, cudaStream_t stream) {
  require(up.ids && sm90::launch_gemv_layer, "the GEMV needs 'ids', and a build for Hopper");
  // Rows are rounded as the GEMMs store them. Float16 might overflow before the router weights.
  write_to(down, nullptr, up.a.dtype == kF16 ? kF32 : kBF16);
  const Combination combination = read_combination(call, up, down);
  call.require_all_read();
  sm90::launch_gemv_layer(up, down, combination, stream);
}

void run_gemms(const Call& call, StreamedGemm up, StreamedGemm down, bool swapped,
               cudaStream_t stream) {
  const Buffer& rows = call.get(up.ids ? "rows" : "out").expect({kF32, kBF16, kF16}, {-1, -1});
  write_to(down, &rows, rows.dtype);
  const Buffer& scratch = call.get("scratch").expect({kS32}, {-1});
  const int64_t words =
      swapped ? sm90::swapped_layer_words(up.bounds.rows, up.bounds.groups, up.a.k, up.cols)
              : std::max(streamed_scratch_words(up.a.rows, up.a.k),
                         streamed_scratch_words(down.a.rows, down.a.k));
  require(scratch.shape[0] >= words, "'scratch' is too small");
  up.scratch = down.scratch = scratch.data;

  std::optional<Combination> combination;
  if (up.ids) combination = read_combination(call, up, down);
  call.require_all_read();
  if (swapped) {
    const int* row_of_choice = sm90::launch_swapped_layer(up, down, stream);
    if (combination) combination->row_of_choice = row_of_choice;
  } else {
    launch_streamed(up, stream);
    launch_streamed(down, stream);
    if (combination) combination->row_of_choice = up.ids, combination->experts = up.bounds.groups;
  }
  if (combination) launch_combine(*combination, stream);
}

}  // namespace

std::string_view run_decode_layer(const Call& call, cudaStream_t stream) {
  enum class Kernels { kStreamed, kSwapped, kGemv };
  const auto kernels = call.choice<Kernels>("kernels", {"streamed", "swapped", "gemv"});
  const bool swapped = kernels == Kernels::kSwapped;
  StreamedGemm up = read_up(call);
  write_to(up, swapped ? nullptr : &call.get("hidden"), up.a.dtype);
  const StreamedGemm down = read_down(call, up);
  if (kernels == Kernels::kGemv) {
    run_gemvs(call, up, down, stream);
    return "gemv_decode_layer";
  }
  run_gemms(call, up, down, swapped, stream);
  return swapped ? "swapped_decode_layer" : "decode_layer";
}

}  // namespace sgmm

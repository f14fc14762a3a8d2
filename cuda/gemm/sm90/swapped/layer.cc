#include "gemm/sm90/swapped/layer.h"

#include <optional>

#include "common/errors.h"
#include "gemm/sm90/swapped/swapped.h"

namespace sgmm::sm90 {
namespace {

using enum DType;

using Launcher = void(const SwappedGemm&, cudaStream_t);

// The kernel for these tokens and weights, if there is one. It is null in a build without Hopper.
std::optional<Launcher*> kernel_for(int token_block, const WeightColumns& weights) {
  const Operand& b = weights.b;
  const auto has = [&](DType element, DType scale, int block_rows, int block_k) {
    return b.dtype == element && b.scales.dtype == scale && b.scales.block_rows == block_rows &&
           b.scales.block_k == block_k && weights.first_row % block_rows == 0;
  };
  if (b.layout != Layout::kKMajor || b.group_scale.values) return {};
  const bool is_int4 = has(kS4, kBF16, 1, 32) || has(kS4, kBF16, 1, 64) || has(kS4, kBF16, 1, 128);
  const bool is_mxfp4 = has(kE2M1, kE8M0, 1, 32);
  if (token_block == 0 && (is_int4 || is_mxfp4)) return launch_swapped_upcast;
  if (token_block == kStepK && is_mxfp4) return launch_swapped_mxfp4;
  if (token_block == kStepK && has(kE4M3, kF32, 128, 128)) return launch_swapped_fp8;
  return {};
}

SwappedGemm swapped_form(const StreamedGemm& streamed, const Bounds& bounds,
                         const PackedTokens& tokens, int* counter) {
  const auto& [first, second] = streamed.weights;
  for (const WeightColumns& weights : streamed.weights) {
    require(kernel_for(streamed.token_block, weights).value_or(nullptr),
            "this build has no swapped GEMM for these tokens and weights");
  }
  const Operand a{nullptr, tokens.dtype, Layout::kKMajor, 1, bounds.rows, first.b.k};
  Gemm gemm{Grouping::kM, a, first.b, bounds};
  gemm.out_dtype = kBF16;
  gemm.scratch = counter;
  return {gemm, tokens, {first, second}};
}

}  // namespace

bool swapped_layer_takes(int token_block, const WeightColumns& weights) {
  return kernel_for(token_block, weights).has_value();
}

int64_t swapped_layer_words(int rows, int groups, int k, int width) {
  return kCounterWords + PackedTokens::words(kBF16, rows, k) +
         PackedTokens::words(kBF16, rows, width) + 2 * groups + 2 * rows;
}

const int* launch_swapped_layer(const StreamedGemm& up, const StreamedGemm& down,
                                cudaStream_t stream) {
  require(up.a.dtype == kBF16 && down.out_dtype == kBF16 &&
              up.activation.family != Activation::Family::kNone && up.cols % 16 == 0,
          "the swapped layer takes bfloat16 tokens and an activation");
  // The scratch holds, in order: tile counters, tokens, hidden rows, bounds, each choice's row,
  // and each hidden row's finished steps.
  const int rows = up.bounds.rows;
  const DType dtype = up.token_block ? kE4M3 : kBF16;
  int* const counters = static_cast<int*>(up.scratch);
  int* const of_tokens = counters + kCounterWords;
  int* const of_hidden = of_tokens + PackedTokens::words(dtype, rows, up.a.k);
  int* const spans = of_hidden + PackedTokens::words(dtype, rows, up.cols);
  int* const row_of_choice = spans + 2 * up.bounds.groups;
  const auto tokens = PackedTokens::in(of_tokens, dtype, rows, up.a.k);
  auto hidden = PackedTokens::in(of_hidden, dtype, rows, up.cols);
  hidden.finished_steps = row_of_choice + rows;
  Bounds bounds = up.bounds;
  if (up.ids) bounds.spans = reinterpret_cast<int2*>(spans);

  SwappedGemm first = swapped_form(up, bounds, tokens, counters);
  first.gemm.hidden.activation = up.activation;
  first.gemm.paired_cols = up.activation.gated ? up.cols : 0;
  first.hidden = hidden;

  SwappedGemm second = swapped_form(down, bounds, hidden, counters + 1);
  second.gemm.out = down.out;
  second.gemm.out_pitch = down.out_pitch;
  second.gemm.zero_padding = down.zero_padding;
  second.chained = true;
  second.early_tiles = tokens.steps / hidden.steps + 1;

  launch_packing({up.a, bounds, tokens, counters, up.ids, up.rows_per_token, row_of_choice, spans,
                  hidden.finished_steps},
                 stream);
  for (const SwappedGemm* job : {&first, &second}) {
    (*kernel_for(up.token_block, job->weights[0]))(*job, stream);
  }
  return row_of_choice;
}

}  // namespace sgmm::sm90

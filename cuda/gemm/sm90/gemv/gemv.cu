// The GEMV's kernel and its two launches. An SM has room for one CTA of each, so the down
// projection loads its first weights while the up projection ends.
#include <algorithm>
#include <bit>

#include "common/launch.h"
#include "gemm/sm90/gemv/cta.cuh"
#include "gemm/stored_formats.h"

namespace sgmm::sm90 {
namespace {

using namespace gemv;

static_assert(sizeof(Shared) <= 113 << 10);
extern __shared__ __align__(128) uint8_t shared_memory[];

template <class Format>
__global__ void __launch_bounds__(kThreads, 2) multiply_vectors(const __grid_constant__ Gemv job) {
  Cta<Format>(job, *reinterpret_cast<Shared*>(shared_memory)).run();
}

Pitches pitches_of(const Operand& b) {
  Pitches pitches{unsigned(bytes_of(b.dtype, b.k))};
  if (const BlockScales& scales = b.scales; scales.present()) {
    pitches.scales = bytes_of(scales.dtype, scales.cols);
    pitches.block_rows_log2 = std::countr_zero<unsigned>(scales.block_rows);
    pitches.step_scales = bytes_of(scales.dtype, step_k_of(b) / scales.block_k);
  }
  return pitches;
}

Matrix matrix_of(const WeightColumns& weights) {
  return {.elements = static_cast<const uint8_t*>(weights.b.data),
          .scales = static_cast<const uint8_t*>(weights.b.scales.values),
          .group_scale = weights.b.group_scale,
          .bias = weights.bias.values,
          .bias_dtype = weights.bias.dtype,
          .first_row = weights.first_row};
}

// The job of the up projection, from which the down projection's differs in a few fields.
Gemv job_of(const StreamedGemm& gemm, int per_token) {
  const Operand& b = gemm.weights[0].b;
  return {.ids = gemm.ids,
          .vectors = static_cast<const uint16_t*>(gemm.a.data),
          .out_rows = unsigned(gemm.bounds.rows),
          .out_cols = unsigned(gemm.cols),
          .parts = gemm.activation.gated ? 2u : 1u,
          .per_token = unsigned(per_token),
          .experts = unsigned(b.batch),
          .k = unsigned(b.k),
          .steps = unsigned(steps_of(b)),
          .steps_inverse = ceil_div(1u << 20, steps_of(b)),
          .segments = unsigned(steps_of(b) * step_k_of(b) / 64),
          .weight_rows = unsigned(b.rows),
          .scale_rows = unsigned(b.scales.rows),
          .pitches = pitches_of(b),
          .matrices = {matrix_of(gemm.weights[0]), matrix_of(gemm.weights[1])},
          .token_block = gemm.token_block,
          .vector_dtype = gemm.a.dtype,
          .product_dtype = gemm.out_dtype,
          .out_dtype = gemm.out_dtype,
          .activation = gemm.activation,
          .out = gemm.out};
}

// Launches one CTA for each SM, or several if their columns would not fit in shared memory.
void launch_job(Gemv job, const Operand& b, cudaStream_t stream) {
  const int most_items = (kBufferSegments - job.segments) * sizeof(Segment) / sizeof(ItemSums);
  const int most_strips = std::min<int>(kMostStrips, most_items / job.steps) / job.parts;
  const int64_t least = int64_t{job.out_rows} * ceil_div(job.out_cols / kStripRows, most_strips);
  const int sms = device_attribute(cudaDevAttrMultiProcessorCount);
  with_stored_format(b, [&]<DType kElement, DType kScale, int kScaleK>() {
    launch<multiply_vectors<stream::Format<kElement, false, kScale, kScaleK>>, Target::kHopper>(
        ceil_div(least, sms) * sms, kThreads, sizeof(Shared), stream, job);
  });
}

}  // namespace

void launch_gemv_layer(const StreamedGemm& up, const StreamedGemm& down,
                       const Combination& combination, cudaStream_t stream) {
  const int per_token = combination.per_token;
  require(gemv_takes(up.weights[0].b, 1) && gemv_takes(down.weights[0].b, per_token),
          "the GEMV takes quantized weights, and only as much of K as fits in shared memory");
  launch_job(job_of(up, per_token), up.weights[0].b, stream);

  Gemv job = job_of(down, per_token);
  job.combines = true;
  job.out_rows = combination.tokens;
  job.parts = per_token;
  job.segments *= per_token;
  job.router_weights = combination.router_weights;
  job.router_weights_dtype = combination.router_weights_dtype;
  job.out = combination.out;
  job.out_dtype = combination.out_dtype;
  launch_job(job, down.weights[0].b, stream);
}

}  // namespace sgmm::sm90

#include "gemm/registry.h"

#include "gemm/sm90/swapped/swapped.h"
#include "gemm/sm90/transposed.h"
#include "gemm/stream/stream.h"
#include "quantize/quantize.h"

namespace sgmm {

// Each is defined in the file of its kernel.
using Launcher = void(const Gemm&, cudaStream_t);
Launcher launch_mma_decode, launch_mma_fp8, launch_mma_upcast, launch_mma_16bit, launch_portable;
// A build for other GPUs leaves these null. It can still plan a call for Hopper, but not load it.
[[gnu::weak]] Launcher launch_hopper_fp8_decode, launch_hopper_fp8_projection,
    launch_hopper_fp8_dact, launch_hopper_fp8, launch_hopper_16bit, launch_hopper_16bit_dact,
    launch_hopper_fp4_decode, launch_hopper_mxfp4, launch_hopper_transposed, launch_hopper_upcast;
bool mma_upcasts(const Operand& a, const Operand& b);

namespace {

using enum DType;

bool has_scales(const Operand& operand, DType dtype, int block_rows, int block_k) {
  const BlockScales& scales = operand.scales;
  return scales.present() && scales.dtype == dtype && scales.block_rows == block_rows &&
         scales.block_k == block_k;
}

bool unscaled(const Gemm& gemm) { return !gemm.a.scales.present() && !gemm.b.scales.present(); }

bool has_fused_epilogue(const Gemm& gemm) { return gemm.hidden.present() || gemm.dact; }

// Whether it reads two whole operands in order, and writes one result.
bool is_unfused(const Gemm& gemm) {
  return !gemm.a.gather.present() && !has_fused_epilogue(gemm) && gemm.halves == Halves::kNone;
}

bool has_fp8_formats(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  const bool promoted_scales =
      has_scales(a, kF32, 1, 128) && (has_scales(b, kF32, 1, 128) || has_scales(b, kF32, 128, 128));
  return is_fp8(a.dtype) && is_fp8(b.dtype) && a.layout != Layout::kMnMajor &&
         b.layout == a.layout && (unscaled(gemm) || promoted_scales);
}

bool accepts_fp8(const Gemm& gemm) {
  // Two decode GEMMs are faster than one of these over both halves.
  const bool halves_pay_off = gemm.halves == Halves::kNone || !is_decode(gemm);
  return has_fp8_formats(gemm) && !gemm.a.gather.present() && !has_fused_epilogue(gemm) &&
         halves_pay_off;
}

// Whether the operands are those that the FP8 kernels with a fused gather or activation can
// multiply.
bool is_blockwise_projection(const Gemm& gemm) {
  return has_fp8_formats(gemm) && gemm.grouping == Grouping::kM && !is_decode(gemm) &&
         gemm.a.dtype == kE4M3 && gemm.b.dtype == kE4M3 && has_scales(gemm.b, kF32, 128, 128);
}

bool accepts_fp8_projection(const Gemm& gemm) {
  const bool fuses = gemm.a.gather.present() || gemm.hidden.present();
  const bool suits_activation =
      !gemm.hidden.present() || (gemm.out_dtype == kBF16 && gemm.tiled_cols() % 128 == 0);
  return fuses && suits_activation && !gemm.dact && is_blockwise_projection(gemm);
}

bool has_fusable_dact(const Gemm& gemm) {
  return gemm.dact && gemm.dact->dtype == kBF16 && gemm.dact->activation.gated &&
         gemm.b.rows % 128 == 0 && gemm.grouping == Grouping::kM && !is_decode(gemm);
}

bool accepts_fp8_dact(const Gemm& gemm) {
  return has_fusable_dact(gemm) && is_blockwise_projection(gemm);
}

bool accepts_16bit_dact(const Gemm& gemm) {
  return has_fusable_dact(gemm) && gemm.a.dtype == kBF16 && gemm.b.dtype == kBF16 &&
         unscaled(gemm) && !gemm.a.gather.present();
}

bool accepts_fp8_decode(const Gemm& gemm) {
  return is_decode(gemm) && is_unfused(gemm) && has_fp8_formats(gemm) &&
         has_scales(gemm.b, kF32, 128, 128);
}

bool accepts_mxfp4(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  const bool has_formats = a.dtype == kE4M3 && has_scales(a, kF32, 1, 128) && b.dtype == kE2M1 &&
                           has_scales(b, kE8M0, 1, 32) && gemm.grouping == Grouping::kM;
  const bool suits_activation =
      !gemm.hidden.present() || (gemm.out_dtype == kBF16 && gemm.tiled_cols() % 32 == 0);
  const bool suits_halves =
      gemm.halves == Halves::kNone || (gemm.halves == Halves::kBAlongN && b.rows % 64 == 0);
  return has_formats && suits_activation && suits_halves && !gemm.dact;
}

bool accepts_16bit(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  return (a.dtype == kBF16 || a.dtype == kF16) && b.dtype == a.dtype && unscaled(gemm) &&
         (gemm.grouping == Grouping::kM || b.layout == a.layout) && !a.gather.present() &&
         !has_fused_epilogue(gemm);
}

bool accepts_upcast(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  const bool mx = (is_fp8(b.dtype) || b.dtype == kE2M1) && has_scales(b, kE8M0, 1, 32);
  const bool nvfp4 = b.dtype == kE2M1 && has_scales(b, kE4M3, 1, 16);
  const bool blockwise = is_fp8(b.dtype) && has_scales(b, kF32, 128, 128);
  // It rounds each scaled INT4 weight to bfloat16, which a result with more bits would show.
  const bool int4 =
      b.dtype == kS4 && gemm.out_dtype == kBF16 && !is_decode(gemm) &&
      (has_scales(b, kBF16, 1, 32) || has_scales(b, kBF16, 1, 64) || has_scales(b, kBF16, 1, 128));
  return gemm.grouping == Grouping::kM && is_unfused(gemm) && a.dtype == kBF16 && a.planes == 1 &&
         b.layout == Layout::kKMajor && (mx || nvfp4 || blockwise || int4);
}

bool accepts_transposed(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  const bool fp4 = b.dtype == kE2M1 && (has_scales(b, kE8M0, 32, 1) || has_scales(b, kE4M3, 16, 1));
  const bool int4 =
      b.dtype == kS4 && gemm.out_dtype == kBF16 &&
      (has_scales(b, kBF16, 32, 1) || has_scales(b, kBF16, 64, 1) || has_scales(b, kBF16, 128, 1));
  return gemm.grouping == Grouping::kM && is_unfused(gemm) && a.dtype == kBF16 && a.planes == 1 &&
         (fp4 || int4);
}

bool accepts_fp4_decode(const Gemm& gemm) {
  return is_decode(gemm) && accepts_upcast(gemm) && gemm.b.dtype == kE2M1;
}

bool accepts_mma_decode(const Gemm& gemm) {
  return is_decode(gemm) && is_unfused(gemm) && can_stream(gemm.a, gemm.b);
}

bool accepts_mma_fp8(const Gemm& gemm) { return is_unfused(gemm) && has_fp8_formats(gemm); }

bool accepts_mma_upcast(const Gemm& gemm) {
  return is_unfused(gemm) && gemm.a.layout != Layout::kMnMajor && mma_upcasts(gemm.a, gemm.b);
}

bool accepts_mma_16bit(const Gemm& gemm) { return is_unfused(gemm) && accepts_16bit(gemm); }

bool accepts_portable(const Gemm& gemm) {
  const auto reads = [](const Operand& operand) {
    return operand.dtype != kS4 && operand.planes == 1 && bits_of(operand.scales.dtype) != 16;
  };
  return is_unfused(gemm) && reads(gemm.a) && reads(gemm.b);
}

int64_t one_word(const Gemm&) { return 1; }

int64_t converted_token_words(const Gemm& gemm) {
  return bits_of(gemm.b.dtype) == 16 ? 1 : streamed_scratch_words(gemm.a.rows, gemm.a.k);
}

using enum Target;
using sm90::step_scale_words;

constexpr Kernel kKernels[] = {
    {"hopper_fp8_decode", kHopper, accepts_fp8_decode, one_word, launch_hopper_fp8_decode},
    {"hopper_mxfp4", kHopper, accepts_mxfp4, sm90::packed_token_words, launch_hopper_mxfp4},
    {"hopper_fp4_decode", kHopper, accepts_fp4_decode, one_word, launch_hopper_fp4_decode},
    {"hopper_fp8_projection", kHopper, accepts_fp8_projection, step_scale_words,
     launch_hopper_fp8_projection},
    {"hopper_fp8_dact", kHopper, accepts_fp8_dact, step_scale_words, launch_hopper_fp8_dact},
    {"hopper_fp8", kHopper, accepts_fp8, step_scale_words, launch_hopper_fp8},
    {"hopper_upcast", kHopper, accepts_upcast, one_word, launch_hopper_upcast},
    {"hopper_transposed", kHopper, accepts_transposed, sm90::stage_scale_words,
     launch_hopper_transposed},
    {"hopper_16bit", kHopper, accepts_16bit, one_word, launch_hopper_16bit},
    {"hopper_16bit_dact", kHopper, accepts_16bit_dact, one_word, launch_hopper_16bit_dact},
    {"mma_decode", kAnyGpu, accepts_mma_decode, converted_token_words, launch_mma_decode},
    {"mma_fp8", kFp8MmaSync, accepts_mma_fp8, one_word, launch_mma_fp8},
    {"mma_upcast", kAnyGpu, accepts_mma_upcast, one_word, launch_mma_upcast},
    {"mma_16bit", kAnyGpu, accepts_mma_16bit, one_word, launch_mma_16bit},
    {"portable", kAnyGpu, accepts_portable, one_word, launch_portable},
};

}  // namespace

std::span<const Kernel> registered_gemms() { return kKernels; }

const Kernel* select_kernel(const Gemm& gemm, int capability, std::string_view name,
                            int64_t scratch_words) {
  require(capability >= 80, "the kernels need compute capability 8.0 or later");
  // One kernel reads quantized weights across their rows, and it reads no others.
  const bool is_transposed = gemm.b.layout == Layout::kMnMajor && bits_of(gemm.b.dtype) < 16;
  for (const Kernel& kernel : kKernels) {
    const bool allowed = (name.empty() || name == kernel.name) &&
                         is_transposed == (kernel.accepts == accepts_transposed);
    if (allowed && runs_on(kernel.target, capability) && kernel.accepts(gemm) &&
        kernel.scratch_words(gemm) <= scratch_words) {
      return &kernel;
    }
  }
  return nullptr;
}

}  // namespace sgmm

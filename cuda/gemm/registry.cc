#include "gemm/registry.h"

#include "gemm/sm100/sm100.h"
#include "gemm/sm90/converted/mxfp4_passes.h"
#include "gemm/sm90/swapped/swapped.h"
#include "gemm/stored_formats.h"
#include "gemm/stream/stream.h"
#include "quantize/quantize.h"

namespace sgmm {

// Each is defined in the file of its kernel.
using Launcher = void(const Gemm&, cudaStream_t);
Launcher launch_mma_decode, launch_mma_fp8, launch_mma_upcast, launch_mma_16bit, launch_mma_thin,
    launch_portable;
// A build for other GPUs leaves these null. It can still plan a call for Hopper, but not load it.
[[gnu::weak]] Launcher launch_hopper_fp8_decode, launch_hopper_fp8_projection,
    launch_hopper_fp8_dact, launch_hopper_fp8, launch_hopper_16bit, launch_hopper_16bit_dact,
    launch_hopper_fp4_decode, launch_hopper_mxfp4, launch_hopper_transposed, launch_hopper_upcast,
    launch_hopper_fp8_transposed, launch_hopper_16bit_gathered, launch_hopper_mxfp4_prefill,
    launch_hopper_upcast_prefill;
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

bool gathers(const Gemm& gemm) { return gemm.a.gather.present() || gemm.b.gather.present(); }

// Whether tiles of 256 rows are full enough to repay converting the weights in shared memory. Only
// such kernels add a low-rank addend to a product with converted weights.
bool repays_converting(const Gemm& gemm, int64_t least_rows) {
  return gemm.low_rank.present() || gemm.a.rows >= least_rows * gemm.bounds.groups;
}

// Whether it reads two whole operands in order, and writes one result.
bool is_unfused(const Gemm& gemm) {
  return !gathers(gemm) && !has_fused_epilogue(gemm) && gemm.halves == Halves::kNone;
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
  const bool suits_addend = !gemm.low_rank.present() || has_scales(gemm.b, kF32, 128, 128);
  return has_fp8_formats(gemm) && !gathers(gemm) && !has_fused_epilogue(gemm) && halves_pay_off &&
         suits_addend;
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
  return has_fusable_dact(gemm) && gemm.a.dtype == kBF16 && gemm.b.dtype == kBF16 && unscaled(gemm);
}

bool accepts_fp8_transposed(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  const bool has_formats = a.dtype == kE4M3 && has_scales(a, kF32, 1, 128) && b.dtype == kE4M3 &&
                           has_scales(b, kF32, 128, 128) && !gemm.k_scale.values;
  return has_formats && !gathers(gemm) && !gemm.hidden.present() &&
         gemm.halves != Halves::kBAlongN && (!gemm.dact || has_fusable_dact(gemm));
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

bool accepts_mxfp4_prefill(const Gemm& gemm) {
  return accepts_mxfp4(gemm) && !gathers(gemm) && repays_converting(gemm, kConvertingRows);
}

bool accepts_16bit_gathered(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  const bool only_stores = gemm.out_dtype == kBF16 && !gemm.accumulate && !gemm.bias.values &&
                           !a.group_scale.values && !b.group_scale.values;
  const bool suits_wgrad = a.layout == Layout::kMnMajor && b.layout == a.layout && only_stores;
  return a.dtype == kBF16 && b.dtype == kBF16 && a.planes * b.planes == 1 &&
         a.gather.present() != b.gather.present() && !has_fused_epilogue(gemm) &&
         (gemm.grouping == Grouping::kM || suits_wgrad);
}

bool accepts_16bit(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  return (a.dtype == kBF16 || a.dtype == kF16) && b.dtype == a.dtype && unscaled(gemm) &&
         (gemm.grouping == Grouping::kM || b.layout == a.layout) && !gathers(gemm) &&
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

bool accepts_upcast_prefill(const Gemm& gemm) {
  return accepts_upcast(gemm) && converts_to_bfloat16(gemm.b.dtype, gemm.b.scales.dtype, false) &&
         gemm.b.k % 32 == 0 && repays_converting(gemm, kUpcastingRows);
}

bool accepts_transposed(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  const DType scale = b.scales.present() ? b.scales.dtype : kF32;
  const bool suits_blocks = !b.scales.present() || (scale == kE4M3 ? b.scales.block_rows == 16
                                                                   : b.scales.block_rows >= 32);
  // Otherwise it rounds each scaled weight to bfloat16, which a result with more bits would show.
  const bool is_exact = (!b.scales.present() || bits_of(scale) == 8) && !gemm.k_scale.values;
  return is_unfused(gemm) && a.dtype == kBF16 && a.planes == 1 && b.rows % 32 == 0 &&
         converts_to_bfloat16(b.dtype, scale, true) && suits_blocks &&
         (is_exact || gemm.out_dtype == kBF16);
}

bool accepts_fp4_decode(const Gemm& gemm) {
  return is_decode(gemm) && accepts_upcast(gemm) && gemm.b.dtype == kE2M1;
}

bool accepts_mma_decode(const Gemm& gemm) {
  return is_decode(gemm) && is_unfused(gemm) && can_stream(gemm.a, gemm.b);
}

// Whether the thin GEMM takes these as its wide and its thin operand.
bool is_thin_product(const Operand& wide, const Operand& thin) {
  const bool has_format = !wide.scales.present() || has_scales(wide, kF32, 1, 128) ||
                          (wide.dtype == kE4M3 && has_scales(wide, kE8M0, 1, 32));
  return is_fp8(wide.dtype) && has_format && thin.dtype == kBF16 && thin.planes == 1 &&
         thin.layout == Layout::kMnMajor && thin.rows <= kThinRows;
}

bool accepts_mma_thin(const Gemm& gemm) {
  return is_unfused(gemm) && (is_thin_product(gemm.a, gemm.b) ||
                              (gemm.grouping == Grouping::kK && is_thin_product(gemm.b, gemm.a)));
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
    {"mma_thin", kAnyGpu, accepts_mma_thin, one_word, launch_mma_thin},
    {"hopper_fp8_decode", kHopper, accepts_fp8_decode, one_word, launch_hopper_fp8_decode},
    {"hopper_mxfp4_prefill", kHopper, accepts_mxfp4_prefill, sm90::mxfp4_scratch_words,
     launch_hopper_mxfp4_prefill, kLowRank},
    {"hopper_mxfp4", kHopper, accepts_mxfp4, sm90::packed_token_words, launch_hopper_mxfp4},
    {"hopper_fp4_decode", kHopper, accepts_fp4_decode, one_word, launch_hopper_fp4_decode},
    {"hopper_fp8_projection", kHopper, accepts_fp8_projection, step_scale_words,
     launch_hopper_fp8_projection, kLowRank},
    {"hopper_fp8_dact", kHopper, accepts_fp8_dact, step_scale_words, launch_hopper_fp8_dact,
     kLowRank},
    {"hopper_fp8", kHopper, accepts_fp8, step_scale_words, launch_hopper_fp8, kLowRank},
    {"hopper_fp8_transposed", kHopper, accepts_fp8_transposed, step_scale_words,
     launch_hopper_fp8_transposed, kLowRank | kTransposedWeights},
    {"hopper_upcast_prefill", kHopper, accepts_upcast_prefill, one_word,
     launch_hopper_upcast_prefill, kLowRank},
    {"hopper_upcast", kHopper, accepts_upcast, one_word, launch_hopper_upcast},
    {"hopper_transposed", kHopper, accepts_transposed, one_word, launch_hopper_transposed,
     kLowRank | kTransposedWeights},
    {"hopper_16bit", kHopper, accepts_16bit, one_word, launch_hopper_16bit, kLowRank},
    {"hopper_16bit_gathered", kHopper, accepts_16bit_gathered, one_word,
     launch_hopper_16bit_gathered},
    {"hopper_16bit_dact", kHopper, accepts_16bit_dact, one_word, launch_hopper_16bit_dact,
     kLowRank},
    {"mma_decode", kAnyGpu, accepts_mma_decode, converted_token_words, launch_mma_decode},
    {"cutlass_mxfp8", kBlackwell, sm100::accepts_mxfp8, sm100::scratch_words, sm100::launch_gemm},
    {"cutlass_mxfp4", kBlackwell, sm100::accepts_mxfp4, sm100::scratch_words, sm100::launch_gemm},
    {"cutlass_nvfp4", kBlackwell, sm100::accepts_nvfp4, sm100::scratch_words, sm100::launch_gemm},
    {"mma_fp8", kFp8MmaSync, accepts_mma_fp8, one_word, launch_mma_fp8},
    {"mma_upcast", kAnyGpu, accepts_mma_upcast, one_word, launch_mma_upcast},
    {"cutlass_bf16", kBlackwell, sm100::accepts_bf16, sm100::scratch_words, sm100::launch_gemm},
    {"mma_16bit", kAnyGpu, accepts_mma_16bit, one_word, launch_mma_16bit},
    {"portable", kAnyGpu, accepts_portable, one_word, launch_portable},
};

bool reads_all_of(const Gemm& gemm, const Kernel& kernel) {
  const bool adds = kernel.reads & kLowRank && !gathers(gemm);
  const bool is_swizzled = gemm.a.layout == Layout::kSwizzled || gemm.b.layout == Layout::kSwizzled;
  if (is_swizzled && kernel.target != kBlackwell) return false;
  return is_transposed(gemm.b) == bool(kernel.reads & kTransposedWeights) &&
         (adds || !gemm.low_rank.present());
}

}  // namespace

std::span<const Kernel> registered_gemms() { return kKernels; }

const Kernel* select_kernel(const Gemm& gemm, int capability, std::string_view name,
                            int64_t scratch_words) {
  require(capability >= 80, "the kernels need compute capability 8.0 or later");
  for (const Kernel& kernel : kKernels) {
    const bool allowed = (name.empty() || name == kernel.name) && reads_all_of(gemm, kernel);
    if (allowed && runs_on(kernel.target, capability) && kernel.accepts(gemm) &&
        kernel.scratch_words(gemm) <= scratch_words) {
      return &kernel;
    }
  }
  return nullptr;
}

}  // namespace sgmm

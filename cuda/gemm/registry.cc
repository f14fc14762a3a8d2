#include "gemm/registry.h"

#include "gemm/sm90/prepare.h"

namespace sgmm {

// Each is defined in the file of its kernel.
using Launcher = void(const Gemm&, cudaStream_t);
Launcher launch_hopper_fp8_decode, launch_hopper_fp8_projection, launch_hopper_fp8,
    launch_hopper_16bit, launch_hopper_fp4_decode, launch_hopper_upcast, launch_portable;

namespace {

using enum DType;

bool has_scales(const Operand& operand, DType dtype, int block_rows, int block_k) {
  const BlockScales& scales = operand.scales;
  return scales.present() && scales.dtype == dtype && scales.block_rows == block_rows &&
         scales.block_k == block_k;
}

bool unscaled(const Gemm& gemm) { return !gemm.a.scales.present() && !gemm.b.scales.present(); }

// Whether tokens are so few that the call is little more than a stream of weights.
bool is_decode(const Gemm& gemm) {
  return gemm.grouping == Grouping::kM && gemm.a.rows <= int64_t{32} * gemm.bounds.groups;
}

// Whether it reads two whole operands in order, and writes one result.
bool is_unfused(const Gemm& gemm) {
  return !gemm.a.gather.present() && !gemm.hidden.present() && gemm.halves == Halves::kNone;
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
  const bool halves_repay = gemm.halves == Halves::kNone || !is_decode(gemm);
  return has_fp8_formats(gemm) && !gemm.a.gather.present() && !gemm.hidden.present() &&
         halves_repay;
}

bool accepts_fp8_projection(const Gemm& gemm) {
  // Every 256 columns gather the tokens anew. Past this many, a sorted copy is faster.
  constexpr int kMostGatheringCols = 512;
  const bool fuses =
      gemm.a.gather.present() ? gemm.b.rows <= kMostGatheringCols : gemm.hidden.present();
  const bool suits_activation =
      !gemm.hidden.present() || (gemm.out_dtype == kBF16 && gemm.tiled_cols() % 128 == 0);
  return fuses && suits_activation && has_fp8_formats(gemm) && gemm.grouping == Grouping::kM &&
         !is_decode(gemm) && gemm.a.dtype == kE4M3 && gemm.b.dtype == kE4M3 &&
         has_scales(gemm.b, kF32, 128, 128);
}

bool accepts_fp8_decode(const Gemm& gemm) {
  return is_decode(gemm) && is_unfused(gemm) && has_fp8_formats(gemm) &&
         has_scales(gemm.b, kF32, 128, 128);
}

bool accepts_16bit(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  return (a.dtype == kBF16 || a.dtype == kF16) && b.dtype == a.dtype && unscaled(gemm) &&
         (gemm.grouping == Grouping::kM || b.layout == a.layout) && !a.gather.present() &&
         !gemm.hidden.present();
}

bool accepts_upcast(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  const bool mx = (is_fp8(b.dtype) || b.dtype == kE2M1) && has_scales(b, kE8M0, 1, 32);
  const bool nvfp4 = b.dtype == kE2M1 && has_scales(b, kE4M3, 1, 16);
  return gemm.grouping == Grouping::kM && is_unfused(gemm) && a.dtype == kBF16 &&
         b.layout == Layout::kKMajor && (mx || nvfp4);
}

bool accepts_fp4_decode(const Gemm& gemm) {
  return is_decode(gemm) && accepts_upcast(gemm) && gemm.b.dtype == kE2M1;
}

int64_t tile_counter(const Gemm&) { return 1; }

constexpr Kernel kKernels[] = {
    {"hopper_fp8_decode", Target::kHopper, true, accepts_fp8_decode, tile_counter,
     launch_hopper_fp8_decode},
    {"hopper_fp8_projection", Target::kHopper, true, accepts_fp8_projection, sm90::step_scale_words,
     launch_hopper_fp8_projection},
    {"hopper_fp8", Target::kHopper, true, accepts_fp8, sm90::step_scale_words, launch_hopper_fp8},
    {"hopper_16bit", Target::kHopper, true, accepts_16bit, tile_counter, launch_hopper_16bit},
    {"hopper_fp4_decode", Target::kHopper, true, accepts_fp4_decode, tile_counter,
     launch_hopper_fp4_decode},
    {"hopper_upcast", Target::kHopper, true, accepts_upcast, tile_counter, launch_hopper_upcast},
    {"portable", Target::kAnyGpu, false, is_unfused, tile_counter, launch_portable},
};

}  // namespace

std::span<const Kernel> registered_gemms() { return kKernels; }

const Kernel* select_kernel(const Gemm& gemm, int capability, std::string_view name) {
  require(capability >= 80, "the kernels need compute capability 8.0 or later");
  for (const Kernel& kernel : kKernels) {
    const bool allowed = name.empty() || name == kernel.name;
    if (allowed && runs_on(kernel.target, capability) && kernel.accepts(gemm)) return &kernel;
  }
  return nullptr;
}

}  // namespace sgmm

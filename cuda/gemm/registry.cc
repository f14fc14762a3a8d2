#include "common/errors.h"
#include "gemm/problem.h"

namespace sgmm {
namespace {

bool has_scales(const Operand& operand, DType dtype, int block_rows, int block_k) {
  const BlockScales& scales = operand.scales;
  return scales.values && scales.dtype == dtype && scales.block_rows == block_rows &&
         scales.block_k == block_k;
}

bool unscaled(const Gemm& gemm) { return !gemm.a.scales.values && !gemm.b.scales.values; }

bool suits_fp8(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  const bool promoted_scales =
      has_scales(a, DType::kF32, 1, 128) &&
      (has_scales(b, DType::kF32, 1, 128) || has_scales(b, DType::kF32, 128, 128));
  return is_fp8(a.dtype) && is_fp8(b.dtype) && a.layout != Layout::kMnMajor &&
         b.layout == a.layout && (unscaled(gemm) || promoted_scales);
}

bool suits_16bit(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  return bits_of(a.dtype) == 16 && b.dtype == a.dtype && unscaled(gemm) &&
         (gemm.grouping == Grouping::kM || b.layout == a.layout);
}

bool suits_upcast(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  const bool mx = bits_of(b.dtype) <= 8 && has_scales(b, DType::kE8M0, 1, 32);
  const bool nvfp4 = b.dtype == DType::kE2M1 && has_scales(b, DType::kE4M3, 1, 16);
  return gemm.grouping == Grouping::kM && a.dtype == DType::kBF16 && !a.scales.values &&
         b.layout == Layout::kKMajor && (mx || nvfp4);
}

}  // namespace

Kernel choose_kernel(const Gemm& gemm, int capability) {
  require(capability >= 80, "the kernels need compute capability 8.0 or later");
  // sm_90a code runs on 9.0 and on nothing later.
  if (capability != 90) return Kernel::kPortable;
  if (suits_fp8(gemm)) {
    const bool decode = gemm.is_decode() && gemm.b.scales.block_rows == 128;
    return decode ? Kernel::kHopperFp8Decode : Kernel::kHopperFp8;
  }
  if (suits_16bit(gemm)) return Kernel::kHopper16Bit;
  if (suits_upcast(gemm)) {
    const bool decode = gemm.is_decode() && gemm.b.dtype == DType::kE2M1;
    return decode ? Kernel::kHopperFp4Decode : Kernel::kHopperUpcast;
  }
  return Kernel::kPortable;
}

}  // namespace sgmm

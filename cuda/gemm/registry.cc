#include "common/errors.h"
#include "gemm/problem.h"

namespace sgmm {
namespace {

bool has_scales(const Operand& operand, DType dtype, int block_rows, int block_depth) {
  const BlockScales& scales = operand.scales;
  return scales.values && scales.dtype == dtype && scales.block_rows == block_rows &&
         scales.block_depth == block_depth;
}

bool unscaled(const Product& product) {
  return !product.a.scales.values && !product.b.scales.values;
}

bool suits_fp8(const Product& product) {
  const Operand &a = product.a, &b = product.b;
  const bool promoted_scales =
      has_scales(a, DType::kF32, 1, 128) &&
      (has_scales(b, DType::kF32, 1, 128) || has_scales(b, DType::kF32, 128, 128));
  return is_fp8(a.dtype) && is_fp8(b.dtype) && a.layout != Layout::kKFirst &&
         b.layout == a.layout && (unscaled(product) || promoted_scales);
}

bool suits_16bit(const Product& product) {
  const Operand &a = product.a, &b = product.b;
  return bits_of(a.dtype) == 16 && b.dtype == a.dtype && unscaled(product) &&
         (product.ragged == Ragged::kRows || b.layout == a.layout);
}

bool suits_widening(const Product& product) {
  const Operand &a = product.a, &b = product.b;
  const bool mx = bits_of(b.dtype) <= 8 && has_scales(b, DType::kE8M0, 1, 32);
  const bool nvfp4 = b.dtype == DType::kE2M1 && has_scales(b, DType::kE4M3, 1, 16);
  return product.ragged == Ragged::kRows && a.dtype == DType::kBF16 && !a.scales.values &&
         b.layout == Layout::kKLast && (mx || nvfp4);
}

}  // namespace

Kernel choose_kernel(const Product& product, int capability) {
  require(capability >= 80, "the kernels need compute capability 8.0 or later");
  // sm_90a code runs on 9.0 and on nothing later.
  if (capability != 90) return Kernel::kPortable;
  if (suits_fp8(product)) {
    const bool decoding = product.is_decoding() && product.b.scales.block_rows == 128;
    return decoding ? Kernel::kHopperFp8Decode : Kernel::kHopperFp8;
  }
  if (suits_16bit(product)) return Kernel::kHopper16Bit;
  if (suits_widening(product)) {
    const bool decoding = product.is_decoding() && product.b.dtype == DType::kE2M1;
    return decoding ? Kernel::kHopperFp4Decode : Kernel::kHopperWidening;
  }
  return Kernel::kPortable;
}

}  // namespace sgmm

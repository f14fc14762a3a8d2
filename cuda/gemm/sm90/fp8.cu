// FP8 times FP8 on Hopper's FP8 tensor cores.
#include "gemm/sm90/direct_mainloop.cuh"
#include "gemm/sm90/gemm_cta.cuh"
#include "gemm/sm90/promoting_mainloop.cuh"

namespace sgmm {
namespace {

using namespace sm90;

template <class Op>
void launch_pair(const Product& product, cudaStream_t stream) {
  using Fp8 = Instruction<Op, 1>;
  if (!product.b.scales.values) {
    if (product.fast_accum)
      return MatmulBlock<DirectLoop<ThreeSlabs, Fp8>>::launch(product, stream);
    return MatmulBlock<PromotingLoop<ThreeSlabs, Fp8, Scaling::kNone>>::launch(product, stream);
  }
  if (product.b.scales.block_rows == 1) {
    return MatmulBlock<PromotingLoop<FourSlabs, Fp8, Scaling::kColumn>>::launch(product, stream);
  }
  MatmulBlock<PromotingLoop<ThreeSlabs, Fp8, Scaling::kWholeTile>>::launch(product, stream);
}

}  // namespace

void launch_hopper_fp8(const Product& product, cudaStream_t stream) {
  const bool b_is_e4m3 = product.b.dtype == DType::kE4M3;
  if (product.a.dtype == DType::kE4M3) {
    if (b_is_e4m3) return launch_pair<gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>>(product, stream);
    return launch_pair<gmma::MMA_64x128x32_F32E4M3E5M2_SS_TN<>>(product, stream);
  }
  if (b_is_e4m3) return launch_pair<gmma::MMA_64x128x32_F32E5M2E4M3_SS_TN<>>(product, stream);
  launch_pair<gmma::MMA_64x128x32_F32E5M2E5M2_SS_TN<>>(product, stream);
}

}  // namespace sgmm

// Plain bfloat16 or float16 operands on Hopper, read in the orientation that they have.
#include "gemm/sm90/direct_mainloop.cuh"
#include "gemm/sm90/gemm_cta.cuh"

namespace sgmm {
namespace {

using namespace sm90;

template <bool kAKFirst, bool kBKFirst>
void launch_oriented(const Product& product, cudaStream_t stream) {
  constexpr auto kA = kAKFirst ? gmma::Major::MN : gmma::Major::K;
  constexpr auto kB = kBKFirst ? gmma::Major::MN : gmma::Major::K;
  using Bf16 = Instruction<gmma::MMA_64x128x16_F32BF16BF16_SS<kA, kB>, 2, kAKFirst, kBKFirst>;
  using F16 = Instruction<gmma::MMA_64x128x16_F32F16F16_SS<kA, kB>, 2, kAKFirst, kBKFirst>;
  if (product.a.dtype == DType::kF16) {
    return MatmulBlock<DirectLoop<ThreeSlabs, F16>>::launch(product, stream);
  }
  MatmulBlock<DirectLoop<ThreeSlabs, Bf16>>::launch(product, stream);
}

}  // namespace

void launch_hopper_16bit(const Product& product, cudaStream_t stream) {
  if (product.a.layout == Layout::kKFirst) return launch_oriented<true, true>(product, stream);
  if (product.b.layout == Layout::kKFirst) return launch_oriented<false, true>(product, stream);
  launch_oriented<false, false>(product, stream);
}

}  // namespace sgmm

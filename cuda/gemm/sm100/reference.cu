// For tests only: a slow kernel that takes the place of CUTLASS's block-scaled ones on Hopper. It
// reads nothing but their arguments, and finds every element and scale by CUTLASS's own layouts.
#include "common/errors.h"
#include "gemm/sm100/problems.h"

namespace sgmm::sm100 {
namespace {

constexpr int kThreads = 256, kCtasPerProblem = 64;

// TMA needs every address and stride to be a multiple of 16 bytes.
__device__ void require_aligned(const void* address, int64_t stride_bits) {
  if (reinterpret_cast<uintptr_t>(address) % 16 || stride_bits % 128) __trap();
}

template <class Variant, class Arrays>
__device__ auto tensors_of(const Arrays& arrays, int problem, int rows, int k) {
  using Element = typename Variant::Element;
  const KMajor stride = arrays.strides[problem];
  require_aligned(arrays.data[problem], cute::get<0>(stride) * cute::sizeof_bits_v<Element>);
  require_aligned(arrays.scales[problem], 0);
  const auto layout = arrays.scale_layouts[problem];
  // TMA would read zeros for scales that lie outside their layout.
  if (cute::size<0>(layout) < rows || cute::size<1>(layout) < k) __trap();
  return cute::make_tuple(cute::make_tensor(cute::recast_ptr<const Element>(arrays.data[problem]),
                                            cute::make_shape(rows, k, 1), stride),
                          cute::make_tensor(arrays.scales[problem], layout));
}

__device__ float entry(VectorUse use, const float* vector, int col, float absent) {
  return use.present ? vector[use.varies ? col : 0] : absent;
}

template <class Variant>
__global__ void __launch_bounds__(kThreads) reference(const Launch<Variant> launch) {
  using Element = typename Variant::Element;
  using Out = typename Variant::Out;
  const Problems<Variant>& problems = *launch.problems;
  const int problem = blockIdx.y;
  const auto [rows, cols, length] = problems.shapes[problem];
  if (rows == 0) return;
  if (length == 0) __trap();
  const auto [a, a_scales] = tensors_of<Variant>(problems.a, problem, rows, length);
  const auto [b, b_scales] = tensors_of<Variant>(problems.b, problem, cols, length);
  const KMajor out_stride = problems.out_strides[problem];
  require_aligned(problems.out[problem], cute::get<0>(out_stride) * cute::sizeof_bits_v<Out>);
  auto out = cute::make_tensor(problems.out[problem], cute::make_shape(rows, cols, 1), out_stride);

  for (int64_t index = blockIdx.x * kThreads + threadIdx.x; index < int64_t{rows} * cols;
       index += kCtasPerProblem * kThreads) {
    const int row = index % rows, col = index / rows;
    double sum = 0;
    // The tensor cores take whole atoms of scales, and zeros for the elements past the end.
    for (int first = 0; first < cute::size<1>(a_scales); first += Variant::kBlock) {
      float block_sum = 0;
      for (int k = first; k < min(first + Variant::kBlock, length); ++k)
        block_sum += float(Element(a(row, k, 0))) * float(Element(b(col, k, 0)));
      sum += double(block_sum) * float(a_scales(row, first, 0)) * float(b_scales(col, first, 0));
    }
    float value = float(sum);
    if (launch.has_a_group_scale) value *= problems.a.group_scales[problem][row];
    value = fmaf(value, entry(launch.b_group_scale, problems.b.group_scales[problem], col, 1.f),
                 entry(launch.bias, problems.biases[problem], col, 0.f));
    out(row, col, 0) = Out(launch.accumulate ? value + float(out(row, col, 0)) : value);
  }
}

}  // namespace

template <class Variant>
const void* GroupedGemm<Variant>::address() {
  return reinterpret_cast<const void*>(reference<Variant>);
}

template <class Variant>
void GroupedGemm<Variant>::run(const Launch<Variant>& launch, cudaStream_t stream) {
  reference<<<dim3(kCtasPerProblem, launch.count), kThreads, 0, stream>>>(launch);
  check_cuda(cudaGetLastError(), "a kernel launch");
}

template struct GroupedGemm<Mxfp8>;
template struct GroupedGemm<Mxfp8ToF32>;
template struct GroupedGemm<Mxfp4>;
template struct GroupedGemm<Nvfp4>;

}  // namespace sgmm::sm100

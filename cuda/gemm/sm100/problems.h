// What CUTLASS's grouped GEMM takes: one problem for each group, as arrays in device memory.
//
// Each of CUTLASS's kernels takes long to compile, so this header includes no other of ours.
#pragma once

#include <cuda_runtime_api.h>

#include <cutlass/numeric_types.h>
#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

namespace sgmm::sm100 {

// The strides of a matrix [rows, k], whose last entry is that of a batch of one.
using KMajor = cute::Stride<int64_t, cute::_1, cute::_0>;
using MnMajor = cute::Stride<cute::_1, int64_t, cute::_0>;

// A variant is the types of one kernel. `kBlock` elements along K share a scale, or with 0 there
// are no scales.
template <class Element_, class Scale_, int kBlock_, class Out_ = cutlass::bfloat16_t,
          class StrideA_ = KMajor, class StrideB_ = KMajor>
struct KernelTypes {
  using Element = Element_;
  using Scale = Scale_;
  using Out = Out_;
  using StrideA = StrideA_;
  using StrideB = StrideB_;
  static constexpr int kBlock = kBlock_;
  using ScaleConfig = cutlass::detail::Sm1xxBlockScaledConfig<kBlock ? kBlock : 32>;
};

template <class StrideA, class StrideB>
using Bf16 = KernelTypes<cutlass::bfloat16_t, void, 0, cutlass::bfloat16_t, StrideA, StrideB>;

struct Mxfp8 : KernelTypes<cutlass::float_e4m3_t, cutlass::float_ue8m0_t, 32> {};
struct Mxfp8ToF32 : KernelTypes<cutlass::float_e4m3_t, cutlass::float_ue8m0_t, 32, float> {};
struct Mxfp4 : KernelTypes<cutlass::float_e2m1_t, cutlass::float_ue8m0_t, 32> {};
struct Nvfp4 : KernelTypes<cutlass::float_e2m1_t, cutlass::float_ue4m3_t, 16> {};
struct Bf16Forward : Bf16<KMajor, MnMajor> {};
struct Bf16Dgrad : Bf16<KMajor, KMajor> {};
struct Bf16Wgrad : Bf16<MnMajor, MnMajor> {};

// A call with more groups takes several launches, so the size of its scratch is fixed.
constexpr int kMostProblems = 1024;

// Problem i computes out = a_group_scale * b_group_scale * (a @ b.T) + bias.
template <class Variant>
struct Problems {
  template <class Entry>
  using Array = Entry[kMostProblems];

  template <class Stride>
  struct Operand {
    Array<const typename Variant::Element*> data;
    Array<Stride> strides;
    Array<const typename Variant::Scale*> scales;
    Array<typename Variant::ScaleConfig::LayoutSF> scale_layouts;
    Array<const float*> group_scales;
  };

  Array<cute::Shape<int, int, int>> shapes;  // M, N and K
  Operand<typename Variant::StrideA> a;
  Operand<typename Variant::StrideB> b;
  Array<const float*> biases;
  Array<typename Variant::Out*> out;
  Array<KMajor> out_strides;
};

// How each problem's group scale or bias is read.
struct VectorUse {
  bool present;
  bool varies;  // whether it has an entry for each column of the result, or one for all
};

template <class Variant>
struct Launch {
  Problems<Variant>* problems;
  int count;
  bool has_a_group_scale;  // with an entry for each row
  VectorUse b_group_scale, bias;
  bool accumulate;  // adds to what `out` holds
  void* workspace;  // for each SM's tensor maps
  size_t workspace_bytes;
  int device, sm_count;
};

// One kernel, which kernel.cu defines for a variant.
template <class Variant>
struct GroupedGemm {
  static const void* address();
  static void run(const Launch<Variant>& launch, cudaStream_t stream);
};

}  // namespace sgmm::sm100

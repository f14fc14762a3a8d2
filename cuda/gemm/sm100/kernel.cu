// One of CUTLASS's grouped GEMMs. The build compiles this file once for each variant of problems.h,
// which it names in SGMM_VARIANT.
//
// With SGMM_STAND_IN, CUTLASS's Hopper kernel takes the place of Blackwell's. It has the same
// arguments and the same epilogue, so an H100 can test those.
#include "gemm/sm100/problems.h"

// The kernels' headers need those of the collectives first.
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
// clang-format off
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

#include <stdexcept>
#include <string>

namespace sgmm::sm100 {
namespace {

using namespace cutlass::epilogue::fusion;
using cute::_0, cute::_1, cute::Int, cute::Shape, cute::Stride;
using cutlass::layout::ColumnMajor, cutlass::layout::RowMajor;
using std::conditional_t, std::is_same_v;

using Chosen = SGMM_VARIANT;
using Element = Chosen::Element;
using Out = Chosen::Out;

// The elements in 16 bytes, to which TMA needs every row aligned.
template <class T>
constexpr int kAlignment = 128 / cute::sizeof_bits_v<T>;
constexpr int kTileK = 8 * kAlignment<Element>;

#ifdef SGMM_STAND_IN
using Arch = cutlass::arch::Sm90;
using MainloopSchedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
#else
using Arch = cutlass::arch::Sm100;
using MainloopSchedule = conditional_t<
    Chosen::kBlock == 0, cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmSm100,
    conditional_t<cute::sizeof_bits_v<Element> == 8,
                  cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf8f6f4Sm100,
                  conditional_t<Chosen::kBlock == 32,
                                cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf4Sm100,
                                cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100>>>;
using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm;
#endif
// With 256 columns, Blackwell's block-scaled kernels would spill registers in this epilogue.
using Tile = Shape<Int<128>, Int<128>, Int<kTileK>>;
using Cluster = Shape<_1, _1, _1>;
using OperatorClass = conditional_t<Chosen::kBlock == 0, cutlass::arch::OpClassTensorOp,
                                    cutlass::arch::OpClassBlockScaledTensorOp>;

// The epilogue is a tree of CUTLASS's visitors:
//   beta * out + (b_group_scale * (a_group_scale * accumulator) + bias)
// A group may start at any row, so its scales and bias are aligned to only one float. A stride of
// type bool chooses at run time between a value for each column and one value for all.
using ForEachRow = Sm90ColBroadcast<0, Tile, float*, float, Stride<_1, _0, _0>, 1>;
using ForEachColumn = Sm90RowBroadcast<0, Tile, float*, float, Stride<_0, bool, _0>, 1>;
template <template <class> class Function, class Result = float>
using Compute = Sm90Compute<Function, Result, float, cutlass::FloatRoundStyle::round_to_nearest>;
using Scaled = Sm90EVT<Compute<cutlass::multiplies>, ForEachRow, Sm90AccFetch>;
using Biased =
    Sm90EVT<Compute<cutlass::homogeneous_multiply_add>, ForEachColumn, Scaled, ForEachColumn>;
using Accumulated = Sm90EVT<Compute<cutlass::homogeneous_multiply_add, Out>,
                            Sm90ScalarBroadcast<float>, Sm90SrcFetch<Out>, Biased>;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Arch, OperatorClass, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float,
    float, Out, RowMajor*, kAlignment<Out>, Out, RowMajor*, kAlignment<Out>, EpilogueSchedule,
    Accumulated>::CollectiveOp;

// CUTLASS names the layout of `b` as that of a matrix [k, n].
using LayoutA = conditional_t<is_same_v<Chosen::StrideA, KMajor>, RowMajor, ColumnMajor>;
using LayoutB = conditional_t<is_same_v<Chosen::StrideB, KMajor>, ColumnMajor, RowMajor>;
using Input = conditional_t<Chosen::kBlock == 0, Element, cute::tuple<Element, Chosen::Scale>>;

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    Arch, OperatorClass, Input, LayoutA*, kAlignment<Element>, Input, LayoutB*, kAlignment<Element>,
    float, Tile, Cluster,
    cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(Epilogue::SharedStorage))>,
    MainloopSchedule>::CollectiveOp;

using Universal =
    cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Shape<int, int, int>>,
                                         Mainloop, Epilogue>;

// A type of its own gives the kernel a short name, by which profilers and sanitizers know it.
template <class Variant>
struct Kernel : Universal {
#ifndef __CUDA_ARCH__
  // This hides the kernel's body from nvcc's pass for the host, which would spend long on it.
  __device__ void operator()(const Params&, char*) {}
#endif
};

void check(cutlass::Status status) {
  if (status == cutlass::Status::kSuccess) return;
  throw std::runtime_error(std::string("CUTLASS's GEMM failed: ") + cutlassGetStatusString(status));
}

}  // namespace

template <class Variant>
const void* GroupedGemm<Variant>::address() {
  return reinterpret_cast<const void*>(cutlass::device_kernel<Kernel<Variant>>);
}

template <class Variant>
void GroupedGemm<Variant>::run(const Launch<Variant>& launch, cudaStream_t stream) {
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<Kernel<Variant>>;
  // The arrays lie on the device, so only their addresses are taken here.
  auto& [shapes, a, b, biases, out, out_strides] = *launch.problems;
  typename Adapter::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGrouped,
                                        {launch.count, shapes, nullptr}};
  if constexpr (Variant::kBlock == 0) {
    arguments.mainloop = {a.data, a.strides, b.data, b.strides};
  } else {
    arguments.mainloop = {a.data,   a.strides,       b.data,   b.strides,
                          a.scales, a.scale_layouts, b.scales, b.scale_layouts};
  }

  // A visitor's arguments are those of its inputs, and then its own. An absent scale or bias is a
  // null pointer, for which CUTLASS uses the default that follows it, 1 or 0.
  const ForEachRow::Arguments a_scale{launch.has_a_group_scale ? a.group_scales : nullptr, 1.f};
  const ForEachColumn::Arguments b_scale{launch.b_group_scale.present ? b.group_scales : nullptr,
                                         1.f,
                                         {{}, launch.b_group_scale.varies, {}}};
  const ForEachColumn::Arguments bias{
      launch.bias.present ? biases : nullptr, 0.f, {{}, launch.bias.varies, {}}};
  const float beta = launch.accumulate;
  arguments.epilogue = {{{{beta}}, {}, {b_scale, {a_scale, {}, {}}, bias, {}}, {}},
                        launch.accumulate ? const_cast<const Out**>(out) : nullptr,
                        out_strides,
                        out,
                        out_strides};
  arguments.hw_info.device_id = launch.device;
  arguments.hw_info.sm_count = launch.sm_count;

  if (Adapter::get_workspace_size(arguments) > launch.workspace_bytes)
    throw std::runtime_error("this GPU has too many SMs for the scratch of CUTLASS's GEMM");
  check(Adapter::can_implement(arguments));
  check(Adapter().run(arguments, launch.workspace, stream));
}

template struct GroupedGemm<Chosen>;

}  // namespace sgmm::sm100

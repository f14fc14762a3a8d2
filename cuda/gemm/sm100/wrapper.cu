// Runs a `Gemm` on one of CUTLASS's grouped kernels. A small kernel turns the bounds into CUTLASS's
// problems on the device, and writes the parts of the result that no problem covers.
#include <algorithm>

#include "common/groups.cuh"
#include "common/launch.h"
#include "gemm/epilogue.cuh"
#include "gemm/sm100/problems.h"
#include "gemm/sm100/sm100.h"

namespace sgmm::sm100 {
namespace {

constexpr int kThreads = 256, kFillingCtas = 256;

// The part of an operand that one group multiplies.
struct Slice {
  int matrix;
  Span rows, ks;
  int atom_row;  // where the scales of its first row lie
};

template <class Variant, class Arrays>
__device__ void describe(Arrays& arrays, int index, const Operand& operand, const Slice& slice,
                         int group) {
  const bool k_major = operand.layout != Layout::kMnMajor;
  const int64_t pitch = k_major ? operand.k : operand.rows;
  const int64_t first = int64_t{slice.matrix} * operand.rows * operand.k +
                        (k_major ? slice.rows.start * pitch + slice.ks.start
                                 : slice.ks.start * pitch + slice.rows.start);
  arrays.data[index] = reinterpret_cast<const typename Variant::Element*>(
      static_cast<const uint8_t*>(operand.data) + bytes_of(operand.dtype, first));
  constexpr bool kKMajor = std::is_same_v<decltype(arrays.strides[0]), KMajor&>;
  cute::get<kKMajor ? 0 : 1>(arrays.strides[index]) = pitch;
  arrays.group_scales[index] = operand.group_scale.at(group, slice.rows.start);
  if constexpr (Variant::kBlock > 0) {
    const int64_t atom = int64_t{slice.atom_row} * atoms_along(operand.k, Variant::kBlock) +
                         slice.ks.start / (kAtomBlocks * Variant::kBlock);
    arrays.scales[index] =
        static_cast<const typename Variant::Scale*>(operand.scales.values) + atom * kAtomBytes;
    // In wgrad a group owns only some atoms of each row. So the layout takes its shape from the
    // group, and its strides from the whole operand.
    const auto layout_for = [&](int k) {
      return Variant::ScaleConfig::tile_atom_to_shape_SFA(cute::make_shape(slice.rows.size, 1, k));
    };
    arrays.scale_layouts[index] = {layout_for(slice.ks.size).shape(),
                                   layout_for(operand.k).stride()};
  }
}

template <class Variant>
__device__ void describe(Problems<Variant>& problems, int index, const Gemm& gemm, int group) {
  const Span span = span_of(gemm.bounds, group);
  const int tile = first_tile(group, span.start);
  Slice a{0, {0, gemm.a.rows}, span}, b{0, {0, gemm.b.rows}, span};
  if (gemm.grouping == Grouping::kM) {
    a = {0, span, {0, gemm.a.k}, tile};
    b = {group, b.rows, a.ks, group * ceil_div(gemm.b.rows, kAtomRows)};
  } else if (Variant::kBlock > 0) {
    a.ks = b.ks = {tile * kTile, ceil_div(span.size, kTile) * kTile};
  }
  // An empty group gets an M of 0, which CUTLASS skips. With only a K of 0, it would store an
  // accumulator that it never set.
  problems.shapes[index] = {span.size ? a.rows.size : 0, b.rows.size, a.ks.size};
  describe<Variant>(problems.a, index, gemm.a, a, group);
  describe<Variant>(problems.b, index, gemm.b, b, group);
  problems.biases[index] = gemm.bias.at(group, 0);
  const int64_t row = gemm.grouping == Grouping::kM ? span.start : group * gemm.a.rows;
  problems.out[index] = static_cast<typename Variant::Out*>(gemm.out) + row * gemm.out_pitch;
  cute::get<0>(problems.out_strides[index]) = gemm.out_pitch;
}

// Writes this CTA's rows of wgrad's result for an empty group, whose product is zero.
template <DType kType>
__device__ void write_empty_group(const Gemm& gemm, int group) {
  for (int row = blockIdx.x; row < gemm.a.rows; row += gridDim.x) {
    const float zero = 0.f * value_or(gemm.a.group_scale, group, row, 1.f);  // keeps a NaN
    for (int col = 8 * threadIdx.x; col < gemm.b.rows; col += 8 * kThreads) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = zero * value_or(gemm.b.group_scale, group, col + i, 1.f) +
                    value_or(gemm.bias, group, col + i, 0.f);
      }
      const int64_t index = (int64_t{group} * gemm.a.rows + row) * gemm.out_pitch + col;
      store_result<Vec8<kType>>(gemm.out, index / 8, values, gemm.accumulate);
    }
  }
}

template <class Variant>
__global__ void __launch_bounds__(kThreads)
    prepare(const __grid_constant__ Gemm gemm, Problems<Variant>* problems, const Span groups) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < groups.size) describe(*problems, index, gemm, groups.start + index);
  constexpr DType kOut = sizeof(typename Variant::Out) == 4 ? DType::kF32 : DType::kBF16;
  if (gemm.grouping == Grouping::kK) {
    for (int first = groups.start; first < groups.end(); first += 32) {
      const int group = first + lane_index();
      const bool is_empty = group < groups.end() && span_of(gemm.bounds, group).size == 0;
      for (unsigned empty = __ballot_sync(kWholeWarp, is_empty); empty; empty &= empty - 1)
        write_empty_group<kOut>(gemm, first + __ffs(empty) - 1);
    }
  } else if (gemm.zero_padding && groups.start == 0) {
    fill_dead_rows(gemm.bounds, gemm.out, bytes_of(kOut, gemm.out_pitch), 0,
                   warp_among_ctas(kFillingCtas));
  }
}

template <class Variant>
const bool kLoaded = register_kernel(GroupedGemm<Variant>::address(), kTarget);

VectorUse use_of(const GroupVector& vector) {
  return {vector.values != nullptr, vector.row_stride != 0};
}

template <class Variant>
void run(const Gemm& gemm, cudaStream_t stream) {
  require(kLoaded<Variant>, "a kernel was launched before it was registered");
  // A tensor map is aligned to 128 bytes.
  auto* const scratch = reinterpret_cast<uint8_t*>(gemm.scratch);
  uint8_t* workspace = scratch + sizeof(Problems<Variant>);
  workspace += -reinterpret_cast<uintptr_t>(workspace) % 128;
  static_assert(sizeof(Problems<Variant>) <= kFixedScratchBytes / 2);
  Launch<Variant> arguments{.problems = reinterpret_cast<Problems<Variant>*>(scratch),
                            .count = 0,
                            .has_a_group_scale = gemm.a.group_scale.values != nullptr,
                            .b_group_scale = use_of(gemm.b.group_scale),
                            .bias = use_of(gemm.bias),
                            .accumulate = gemm.accumulate,
                            .workspace = workspace,
                            .workspace_bytes = size_t(scratch + kFixedScratchBytes - workspace),
                            .device = current_device(),
                            .sm_count = device_attribute(cudaDevAttrMultiProcessorCount)};
  static_assert(kFillingCtas * kThreads >= kMostProblems);
  for (int first = 0; first < gemm.bounds.groups; first += kMostProblems) {
    arguments.count = std::min(gemm.bounds.groups - first, kMostProblems);
    launch<prepare<Variant>, kTarget, Start::kAfterPrevious>(
        kFillingCtas, kThreads, 0, stream, gemm, arguments.problems, Span{first, arguments.count});
    GroupedGemm<Variant>::run(arguments, stream);
  }
}

}  // namespace

Target built_target() { return kTarget; }

void launch_gemm(const Gemm& given, cudaStream_t stream) {
  Gemm gemm = given;
  uint8_t* scratch = reinterpret_cast<uint8_t*>(gemm.scratch) + kFixedScratchBytes;
  const bool is_ragged = gemm.grouping == Grouping::kM;
  gemm.a = swizzle(given.a, is_ragged, gemm.bounds, scratch, stream);
  scratch += swizzling_bytes(given.a, is_ragged, gemm.bounds.groups);
  gemm.b = swizzle(given.b, false, gemm.bounds, scratch, stream);

  if (accepts_mxfp4(gemm)) return run<Mxfp4>(gemm, stream);
  if (accepts_nvfp4(gemm)) return run<Nvfp4>(gemm, stream);
  if (accepts_mxfp8(gemm)) {
    return gemm.out_dtype == DType::kF32 ? run<Mxfp8ToF32>(gemm, stream) : run<Mxfp8>(gemm, stream);
  }
  if (gemm.grouping == Grouping::kK) return run<Bf16Wgrad>(gemm, stream);
  gemm.b.layout == Layout::kMnMajor ? run<Bf16Forward>(gemm, stream) : run<Bf16Dgrad>(gemm, stream);
}

int64_t scale_offset(int rows, int length, int block, int row, int k) {
  const auto shape = cute::make_shape(rows, 1, length);
  return block == Nvfp4::kBlock ? Nvfp4::ScaleConfig::tile_atom_to_shape_SFA(shape)(row, k, 0)
                                : Mxfp8::ScaleConfig::tile_atom_to_shape_SFA(shape)(row, k, 0);
}

}  // namespace sgmm::sm100

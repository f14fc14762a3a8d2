// The GEMMs for compute capability 10.x, which are CUTLASS's.
//
// Only a build with SGMM_BLACKWELL defines the weak names here. Any build can plan a call for them.
#pragma once

#include "common/launch.h"
#include "common/swizzle.h"
#include "gemm/problem.h"

namespace sgmm::sm100 {

// The GPUs on which these kernels run. With SGMM_STAND_IN, tests run them on Hopper.
#ifdef SGMM_STAND_IN
constexpr Target kTarget = Target::kHopper;
#else
constexpr Target kTarget = Target::kBlackwell;
#endif

[[gnu::weak]] Target built_target();
[[gnu::weak]] void launch_gemm(const Gemm& gemm, cudaStream_t stream);

// For tests: where CUTLASS looks for the scale of element (`row`, `k`) of a matrix.
[[gnu::weak]] int64_t scale_offset(int rows, int length, int block, int row, int k);

// Whether this build has these kernels for a GPU.
inline bool is_built_for(int capability) {
  return built_target && runs_on(built_target(), capability);
}

// The scratch starts with CUTLASS's arrays and its tensor maps, which take 768 bytes for each SM.
constexpr int kFixedScratchBytes = 512 << 10;

// How many rows of atoms an operand's swizzled scales have. Only the `a` of an M-grouped GEMM has
// ragged rows, where each group starts a new row of atoms.
inline int64_t atom_rows_of(const Operand& operand, bool has_ragged_rows, int groups) {
  if (has_ragged_rows) return operand.rows / kTile + groups;
  const int matrices = operand.layout == Layout::kTiled ? 1 : operand.batch;
  return int64_t{matrices} * ceil_div(operand.rows, kAtomRows);
}

// The elements that share one scale on the tensor cores.
inline int native_block(DType scale_dtype) { return scale_dtype == DType::kE4M3 ? 16 : 32; }

// The scratch that `swizzle` takes for an operand: for its scales, and for the elements of tiles.
inline int64_t swizzling_bytes(const Operand& operand, bool has_ragged_rows, int groups) {
  if (!operand.scales.present() || operand.layout == Layout::kSwizzled) return 0;
  const int64_t column_bytes = atom_rows_of(operand, has_ragged_rows, groups) * kAtomBytes;
  if (operand.layout == Layout::kTiled)
    return (column_bytes + int64_t{operand.rows} * kTile) * operand.batch;
  return column_bytes * atoms_along(operand.k, native_block(operand.scales.dtype));
}

// Returns a block-scaled operand in the layout `kSwizzled`. What has to move goes to `scratch`.
Operand swizzle(const Operand& operand, bool has_ragged_rows, const Bounds& bounds,
                uint8_t* scratch, cudaStream_t stream);

inline int64_t scratch_words(const Gemm& gemm) {
  const int groups = gemm.bounds.groups;
  return (kFixedScratchBytes + swizzling_bytes(gemm.a, gemm.grouping == Grouping::kM, groups) +
          swizzling_bytes(gemm.b, false, groups)) /
         4;
}

// The conditions that all of these kernels share. The result's width must be a multiple of 8, since
// TMA stores whole chunks of 16 bytes.
inline bool is_plain_gemm(const Gemm& gemm) {
  const GroupVector& of_a = gemm.a.group_scale;
  const bool scales_each_row = !of_a.values || of_a.row_stride == 1 || gemm.a.rows == 1;
  return !is_decode(gemm) && scales_each_row && gemm.a.dtype == gemm.b.dtype &&
         gemm.b.rows % 8 == 0 && !gemm.a.gather.present() && !gemm.b.gather.present() &&
         !gemm.hidden.present() && !gemm.dact && gemm.halves == Halves::kNone;
}

// A block may cover several of the tensor cores' blocks, which then get equal scales.
template <DType kElement, DType kScale>
bool accepts_block_scaled(const Gemm& gemm) {
  const auto suits = [](const Operand& operand) {
    const BlockScales& scales = operand.scales;
    return operand.layout != Layout::kMnMajor && operand.dtype == kElement && scales.present() &&
           scales.dtype == kScale && scales.block_k % native_block(kScale) == 0 &&
           operand.k % (128 / bits_of(kElement)) == 0;
  };
  const bool has_variant = is_fp8(kElement)
                               ? gemm.out_dtype != DType::kF16
                               : gemm.out_dtype == DType::kBF16 && gemm.grouping == Grouping::kM;
  return is_plain_gemm(gemm) && suits(gemm.a) && suits(gemm.b) && has_variant;
}

constexpr auto accepts_mxfp8 = accepts_block_scaled<DType::kE4M3, DType::kE8M0>;
constexpr auto accepts_mxfp4 = accepts_block_scaled<DType::kE2M1, DType::kE8M0>;
constexpr auto accepts_nvfp4 = accepts_block_scaled<DType::kE2M1, DType::kE4M3>;

inline bool accepts_bf16(const Gemm& gemm) {
  const Operand &a = gemm.a, &b = gemm.b;
  const bool has_layouts = gemm.grouping == Grouping::kM ||
                           (a.layout == Layout::kMnMajor && b.layout == Layout::kMnMajor);
  return is_plain_gemm(gemm) && a.dtype == DType::kBF16 && gemm.out_dtype == DType::kBF16 &&
         a.planes == 1 && b.planes == 1 && has_layouts;
}

}  // namespace sgmm::sm100

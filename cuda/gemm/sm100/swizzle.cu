// Brings an operand that the quantizer did not swizzle, such as a stored weight, into the layout of
// common/swizzle.h. Only its scales are copied, unless it is tiled.
#include "common/groups.cuh"
#include "gemm/block_scales.cuh"
#include "gemm/sm100/sm100.h"

namespace sgmm::sm100 {
namespace {

constexpr int kThreads = 256, kAtomsAtOnce = kThreads / 32;

// The scales of four blocks of one row, from element `k` on. Those past the row's end are 0.
__device__ uint32_t four_scales(const Operand& operand, int matrix, int row, int k, int block) {
  const BlockScales& scales = operand.scales;
  const int scale_row = row >> log2_of(scales.block_rows), shift = log2_of(scales.block_k);
  const uint8_t* of_row = static_cast<const uint8_t*>(scales.values) +
                          (int64_t{matrix} * scales.rows + scale_row) * scales.cols;
  uint32_t word = 0;
  if (scales.block_k == block && scales.cols % kAtomBlocks == 0) {
    word = __ldg(reinterpret_cast<const uint32_t*>(of_row + (k >> shift)));
  } else {
#pragma unroll
    for (int i = 0; i < kAtomBlocks; ++i, k += block) {
      if (k < operand.k) word |= __ldg(of_row + (k >> shift)) << 8 * i;
    }
  }
  if (scales.dtype != DType::kE4M3) return word;
  // The tensor cores ignore the sign of an NVFP4 scale, so a negative one becomes NaN.
  return (word | __vcmpgtu4(word, 0x80808080u)) & 0x7f7f7f7fu;
}

// Writes the 16 bytes of an atom that belong to `row`, which is below 32, and to three later rows.
// The atom's first block starts at `k`.
__device__ void write_rows(uint8_t* atom, const Operand& operand, int matrix, Span rows, int row,
                           int k, int block) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (row + 32 * i < rows.size)
      words[i] = four_scales(operand, matrix, rows.start + row + 32 * i, k, block);
  }
  *reinterpret_cast<uint4*>(atom + offset_in_atom(row, 0)) = {words[0], words[1], words[2],
                                                              words[3]};
}

// The matrix, and the rows in it, of one row of atoms.
__device__ RowTile rows_of_stack(const Operand& operand, int atom_row) {
  const int each = ceil_div(operand.rows, kAtomRows), first = atom_row % each * kAtomRows;
  return {atom_row / each, {first, min(operand.rows - first, kAtomRows)}};
}

// A CTA writes eight neighbouring atoms. `bounds` has no spans unless the rows are ragged.
__global__ void __launch_bounds__(kThreads)
    swizzle_scales(const Operand operand, const Bounds bounds, const int block, uint8_t* scales) {
  const int atoms = atoms_along(operand.k, block), ctas = ceil_div(atoms, kAtomsAtOnce);
  const int atom_row = blockIdx.x / ctas;
  const int atom = blockIdx.x % ctas * kAtomsAtOnce + threadIdx.x % kAtomsAtOnce;
  const auto [matrix, rows] = bounds.spans ? RowTile{0, find_row_tile(bounds, atom_row).rows}
                                           : rows_of_stack(operand, atom_row);
  if (rows.size == 0 || atom >= atoms) return;
  write_rows(scales + (int64_t{atom_row} * atoms + atom) * kAtomBytes, operand, matrix, rows,
             threadIdx.x / kAtomsAtOnce, atom * kAtomBlocks * block, block);
}

// A CTA moves 128 rows of one FP8 tile, and writes their atom.
__global__ void __launch_bounds__(kThreads)
    join_tiles(const Operand operand, const Bounds bounds, uint8_t* scales, uint4* data) {
  constexpr int kChunks = kTile / 16;
  const int tile = blockIdx.x % operand.batch, atom_row = blockIdx.x / operand.batch;
  if (find_row_tile(bounds, tile).rows.size == 0) return;
  const Span rows = rows_of_stack(operand, atom_row).rows;
  const uint4* source =
      static_cast<const uint4*>(operand.data) + int64_t{tile} * operand.rows * kChunks;
#pragma unroll
  for (int first = 0; first < kAtomRows; first += kThreads / kChunks) {
    const int64_t row = rows.start + first + threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
    if (row < rows.end())
      data[(row * operand.batch + tile) * kChunks + chunk] = __ldg(source + row * kChunks + chunk);
  }
  if (threadIdx.x < 32)
    write_rows(scales + int64_t{blockIdx.x} * kAtomBytes, operand, tile, rows, threadIdx.x, 0, 32);
}

}  // namespace

Operand swizzle(const Operand& operand, bool has_ragged_rows, const Bounds& bounds,
                uint8_t* scratch, cudaStream_t stream) {
  if (swizzling_bytes(operand, has_ragged_rows, bounds.groups) == 0) return operand;
  const int64_t atom_rows = atom_rows_of(operand, has_ragged_rows, bounds.groups);
  const int block = native_block(operand.scales.dtype);
  Operand swizzled = operand;
  swizzled.layout = Layout::kSwizzled;
  if (operand.layout == Layout::kTiled) {
    require(int64_t{operand.batch} * kTile < int64_t{1} << 31,
            "the ragged axis has too many tiles");
    const int64_t atoms = atom_rows * operand.batch;
    auto* const data = reinterpret_cast<uint4*>(scratch + atoms * kAtomBytes);
    launch<join_tiles, kTarget, Start::kAfterPrevious>(atoms, kThreads, 0, stream, operand, bounds,
                                                       scratch, data);
    swizzled.data = data;
    swizzled.batch = 1;
    swizzled.k = operand.batch * kTile;
  } else {
    const int64_t ctas = atom_rows * ceil_div(atoms_along(operand.k, block), kAtomsAtOnce);
    launch<swizzle_scales, kTarget, Start::kAfterPrevious>(
        ctas, kThreads, 0, stream, operand, has_ragged_rows ? bounds : Bounds{}, block, scratch);
  }
  swizzled.scales = block_scales_of(swizzled, operand.scales.dtype, 1, block);
  swizzled.scales.values = scratch;
  return swizzled;
}

}  // namespace sgmm::sm100

// The order in which Blackwell's tensor cores read one-byte block scales.
//
// A matrix of scales is cut into atoms of 128 rows by 4 blocks, which lie in row-major order. Each
// atom is 512 bytes, ordered [row % 32][row / 32][block]. So row 33's third scale is byte 22.
//
// A ragged matrix that is quantized
//   rowwise     keeps its elements [rows, k]. Its scales have a row of atoms for each tile of
//               common/groups.h, so every group starts a new atom.
//   columnwise  has its tiles side by side, as one matrix [columns, tiles * 128].
#pragma once

#include "common/formats.h"

namespace sgmm {

constexpr int kAtomRows = 128, kAtomBlocks = 4, kAtomBytes = kAtomRows * kAtomBlocks;

__host__ __device__ constexpr unsigned offset_in_atom(unsigned row, unsigned block) {
  return row % 32 * 16 + row / 32 * kAtomBlocks + block;
}

// The atoms in one row of them, for `k` elements in blocks of `block`.
__host__ __device__ constexpr int atoms_along(int k, int block) {
  return ceil_div(k, kAtomBlocks * block);
}

}  // namespace sgmm

// Where the groups of a ragged axis lie. A group is the consecutive rows of one expert. A row in
// some group is live. A row before, between or after the groups is dead, and may hold anything.
#pragma once

#include "common/formats.h"

namespace sgmm {

// A ragged matrix that is quantized columnwise is cut into tiles of this many rows, starting anew
// at each group. Each tile is stored transposed, which gives the shape [tiles, columns, kTile].
constexpr int kTile = 128;

// `spans` is in device memory. It holds each group's first row and the row after its last, with the
// groups in ascending order.
struct Bounds {
  const int2* spans;
  int groups;
  int rows;

  __host__ __device__ int tiles() const { return rows / kTile + groups; }
};

// Row i of a gathered matrix is row `rows[i]` of a source matrix. An index outside the source gives
// a row of zeros.
struct Gather {
  const int* rows;
  int source_rows;

  __host__ __device__ bool present() const { return source_rows > 0; }
};

}  // namespace sgmm

// Where the groups of a ragged axis lie.
#pragma once

#include "common/formats.h"

namespace sgmm {

// A matrix quantized columnwise, along its ragged axis, is a stack of transposed runs of this many
// rows.
constexpr int kTile = 128;

// Device memory: the first row of each group and the row after its last, in order.
struct Bounds {
  const int2* spans;
  int groups;
  int rows;

  __host__ __device__ int tiles() const { return rows / kTile + groups; }
};

// For each row of a ragged axis, the row of a source matrix that stands there. An index outside the
// source gives zeros.
struct Gather {
  const int* rows;
  int source_rows;

  __host__ __device__ bool present() const { return source_rows > 0; }
};

}  // namespace sgmm

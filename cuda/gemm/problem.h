// A grouped GEMM as the kernels see it.
#pragma once

#include "common/activation.h"
#include "common/groups.h"

namespace sgmm {

struct HiddenGradient;

// Which axis the groups split: M in the forward pass and dgrad, K in wgrad.
enum class Grouping : int32_t { kM, kK };

// [batch, rows, k], [batch, k, rows], or [tiles, rows, kTile] for a ragged K.
enum class Layout : int32_t { kKMajor, kMnMajor, kTiled };

// A float32 for each group and each row of an operand; a stride of 0 shares it.
struct GroupVector {
  const float* values;
  int group_stride;
  int row_stride;

  __host__ __device__ const float* at(int group, int row) const {
    return values + int64_t{group} * group_stride + int64_t{row} * row_stride;
  }
};

// [batch, rows, cols], each entry covering block_rows x block_k elements.
struct BlockScales {
  const void* values;
  DType dtype;
  int block_rows, block_k;
  int rows, cols;

  __host__ __device__ bool present() const { return block_k > 0; }
};

struct Operand {
  const void* data;
  DType dtype;
  Layout layout;
  int batch, rows, k;
  BlockScales scales;
  GroupVector group_scale;  // the scales that are constant along K
  Gather gather;            // only for the `a` of an M-grouped GEMM
  int planes = 1;           // `data` holds this many whole operands in bfloat16, which add up
};

// The products of planes that a GEMM adds up. Each plane is the rounded remainder of those before,
// so that planes i and j make about 2^(-8 (i + j)) of the sum. The smallest product comes first.
struct PlanePairs {
  int count = 1;
  uint8_t a[6], b[6];
};

inline PlanePairs plane_pairs_of(const Operand& a, const Operand& b, bool full_precision) {
  PlanePairs pairs{0};
  for (int order = full_precision ? 2 : 1; order >= 0; --order) {
    for (int i = 0; i <= order; ++i) {
      if (i >= a.planes || order - i >= b.planes) continue;
      pairs.a[pairs.count] = i;
      pairs.b[pairs.count++] = order - i;
    }
  }
  return pairs;
}

// Gate and up weights that lie in two arrays act as one `b`, and their gradient as one result.
enum class Halves : int32_t { kNone, kOfBAlongN, kOfBAlongK, kOfOut };

// The activation of the result, in the format of `a`: bfloat16, or E4M3 with a float32 scale for
// each 1x128 block.
struct Hidden {
  Activation activation;
  uint8_t* data;
  uint32_t* scales;

  __host__ __device__ bool present() const {
    return activation.family != Activation::Family::kNone;
  }
};

// The geometry of an operand's block scales, with no values yet.
inline BlockScales block_scales_of(const Operand& operand, DType dtype, int block_rows,
                                   int block_k) {
  return {nullptr,
          dtype,
          block_rows,
          block_k,
          ceil_div(operand.rows, block_rows),
          ceil_div(operand.k, block_k)};
}

// out = a.group_scale * b.group_scale * (a @ b.T) + bias, as one matrix whose rows are `out_pitch`
// apart.
struct Gemm {
  Grouping grouping;
  Operand a, b;
  Bounds bounds;
  GroupVector bias;
  void* out;  // may be null if there is a `hidden`, and is if there is a `dact`
  DType out_dtype;
  int out_pitch;
  bool fast_accum, full_precision, zero_padding;
  int* scratch;     // a counter of tiles; from word 4 on, room to rearrange scales
  bool accumulate;  // adds to what `out` holds
  Halves halves;
  void* second_half;  // of `b` or of `out`
  Hidden hidden;
  PlanePairs plane_pairs;
  const HiddenGradient* dact;  // on the host: what takes the result as its `dh`

  // The columns that tiles are numbered over. A gated activation pairs each with one of the up
  // half.
  __host__ __device__ int tiled_cols() const {
    return hidden.activation.gated ? b.rows / 2 : b.rows;
  }

  __host__ __device__ int out_rows() const {
    return grouping == Grouping::kM ? a.rows : bounds.groups * a.rows;
  }
};

}  // namespace sgmm

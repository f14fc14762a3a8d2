// A grouped GEMM as the kernels see it. It computes a @ b.T, so both operands are described as
// `rows` by `k`: the rows of `a` are the result's rows, and the rows of `b` are its columns.
#pragma once

#include "common/activation.h"
#include "common/groups.h"

namespace sgmm {

struct HiddenGradient;

// Which axis the groups split: M in the forward pass and dgrad, K in wgrad.
enum class Grouping : int32_t { kM, kK };

// How an operand lies in memory:
//   kKMajor    [batch, rows, k]
//   kMnMajor   [batch, k, rows]
//   kTiled     [tiles, rows, kTile], where K is the ragged axis (see common/groups.h)
//   kSwizzled  [batch, rows, k], with the scales and tiles of common/swizzle.h
enum class Layout : int32_t { kKMajor, kMnMajor, kTiled, kSwizzled };

// A float32 for each group and each row of an operand, such as a bias. With a stride of 0, all
// groups or all rows share one value.
struct GroupVector {
  const float* values;
  int group_stride;
  int row_stride;

  __host__ __device__ const float* at(int group, int row) const {
    return values + int64_t{group} * group_stride + int64_t{row} * row_stride;
  }
};

// An array [batch, rows, cols] of scales, each of which covers block_rows x block_k elements.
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
  Gather gather;            // along the ragged axis
  int planes = 1;           // `data` holds this many planes, one after another; see `PlanePairs`
};

// The tensor cores take a float32 or float16 operand as a sum of bfloat16 arrays, its planes. Each
// plane is the rounded remainder of those before it, so the product of planes i and j is about
// 2^(-8 (i + j)) of the result. This lists the products that a GEMM adds up, the smallest first.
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

// Gate and up weights may lie in two arrays that act as one `b`, and so may their gradients in
// `out`. This says which array is split in halves, and along which axis.
enum class Halves : int32_t { kNone, kBAlongN, kBAlongK, kOut };

// The output of a fused activation: the hidden rows, in E4M3 with a float32 scale for each 1x128
// block.
struct Hidden {
  Activation activation;
  uint8_t* data;
  uint32_t* scales;

  __host__ __device__ bool present() const {
    return activation.family != Activation::Family::kNone;
  }
};

// An adapter's product `u @ v[group].T`, which an M-grouped GEMM adds to its accumulator. `u` is
// [rows, rank] and `v` is [groups, columns, rank], both in bfloat16.
struct LowRank {
  const void* u;
  const void* v;
  int rank;

  __host__ __device__ bool present() const { return rank > 0; }
};

// Whether these are quantized weights that a GEMM contracts across their stored rows, as dgrad
// does with the copy that the forward GEMM reads.
inline bool is_transposed(const Operand& b) {
  return b.layout == Layout::kMnMajor && bits_of(b.dtype) < 16;
}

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
  void* out;  // optional with `hidden`, and null with `dact`
  DType out_dtype;
  int out_pitch;
  bool fast_accum, full_precision, zero_padding;
  int* scratch;     // the tile counter, and from word 4 on room for transposed scales
  bool accumulate;  // adds to what `out` holds
  Halves halves;
  void* second_half;  // of `b` or of `out`
  Hidden hidden;
  PlanePairs plane_pairs;
  const HiddenGradient* dact;  // host memory: a fused backward pass, whose `dh` is the result
  int paired_cols;  // if not 0, each tile also takes the columns that lie this much further on
  LowRank low_rank;
  GroupVector k_scale;  // for transposed weights, a further scale for each stored row

  // The number of columns that are cut into tiles. With a gated activation these are the gate
  // half's. Unless columns are paired, each tile is then followed by the matching tile of the up
  // half.
  __host__ __device__ int tiled_cols() const {
    if (paired_cols) return paired_cols;
    return hidden.activation.gated ? b.rows / 2 : b.rows;
  }

  __host__ __device__ int out_rows() const {
    return grouping == Grouping::kM ? a.rows : bounds.groups * a.rows;
  }
};

// A call with at most this many rows a group, on average, is a decode: its time goes into reading
// the weights.
constexpr int kDecodeRows = 32;

inline bool is_decode(const Gemm& gemm) {
  return gemm.grouping == Grouping::kM && gemm.a.rows <= int64_t{kDecodeRows} * gemm.bounds.groups;
}

// A thin GEMM has an operand with at most this many rows, such as the factor of an adapter.
constexpr int kThinRows = 64;

// A bias is indexed like a `GroupVector`, but may be float32, bfloat16 or float16.
struct Bias {
  const void* values;
  DType dtype;
  int group_stride, row_stride;

  __host__ __device__ int64_t index(int group, int row) const {
    return int64_t{group} * group_stride + int64_t{row} * row_stride;
  }
};

// The weights and the bias of some columns of a result, such as gate's or up's.
struct WeightColumns {
  Operand b;
  Bias bias;
  int first_row;  // where in `b` and `bias` they start
};

inline WeightColumns columns_of(const Gemm& gemm) {
  return {gemm.b, {gemm.bias.values, DType::kF32, gemm.bias.group_stride, gemm.bias.row_stride}};
}

}  // namespace sgmm

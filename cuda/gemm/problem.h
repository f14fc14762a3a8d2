// A grouped product as the kernels see it, and the choice among them.
#pragma once

#include "common/groups.h"

namespace sgmm {

// Which axis the groups split: the rows of `a` and of the result, or the contracted axis.
enum class Ragged : int32_t { kRows, kContraction };

// [members, rows, depth], [members, depth, rows], or one member for each tile of a ragged axis.
enum class Layout : int32_t { kKLast, kKFirst, kTiled };

// A float32 for each group and line; a stride of 0 shares it.
struct LineValues {
  const float* values;
  int group_stride;
  int line_stride;

  __host__ __device__ const float* at(int group, int line) const {
    return values + int64_t{group} * group_stride + int64_t{line} * line_stride;
  }
};

// [members, rows, cols], each entry covering block_rows x block_depth elements.
struct BlockScales {
  const void* values;
  DType dtype;
  int block_rows, block_depth;
  int rows, cols;
};

struct Operand {
  const void* data;
  DType dtype;
  Layout layout;
  int members, rows, depth;
  BlockScales scales;
  LineValues factor;  // the scales that are constant along the contraction
};

// out = a.factor * b.factor * (a @ b.T) + bias, as one matrix whose rows are `out_pitch` apart.
struct Product {
  Ragged ragged;
  Operand a, b;
  Bounds bounds;
  LineValues bias;
  void* out;
  DType out_dtype;
  int out_pitch;
  bool fast_accum, full_precision, define_dead;
  int* scratch;  // a counter of tiles; from word 4 on, room to rearrange scales
  int scratch_words;

  __host__ __device__ int out_rows() const {
    return ragged == Ragged::kRows ? a.rows : bounds.groups * a.rows;
  }

  // Whether tokens are so few that the call is little more than a stream of weights.
  bool is_decoding() const {
    return ragged == Ragged::kRows && a.rows <= int64_t{32} * bounds.groups;
  }
};

enum class Kernel {
  kHopperFp8Decode,
  kHopperFp8,
  kHopper16Bit,
  kHopperFp4Decode,
  kHopperWidening,
  kPortable
};

// Reads only the formats, layouts and sizes of `product`. Throws below capability 80.
Kernel choose_kernel(const Product& product, int capability);

void launch_hopper_fp8(const Product& product, cudaStream_t stream);
void launch_hopper_fp8_decoding(const Product& product, cudaStream_t stream);
void launch_hopper_16bit(const Product& product, cudaStream_t stream);
void launch_hopper_widening(const Product& product, cudaStream_t stream);
void launch_hopper_fp4_decoding(const Product& product, cudaStream_t stream);
void launch_portable(const Product& product, cudaStream_t stream);

}  // namespace sgmm

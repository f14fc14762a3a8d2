// Grouped quantization as the kernels see it.
#pragma once

#include "common/activation.h"
#include "common/groups.h"

namespace sgmm {

// The value to quantize: x, activation(x), or with `dy` the gradient with respect to x.
struct Source {
  const void *x, *up, *dy;
  DType dtype;
  Activation activation;
  int x_pitch, dy_pitch;  // `up` has the pitch of `x`
  int up_from;            // the first column of a gated gradient that belongs to `up`
};

enum class Rule : int32_t { kPowerOfTwo, kAmax, kTwoLevel };

// One quantized result, whose rows run along the quantized axis.
struct Output {
  void* data;
  DType element;
  Rule rule;
  int pitch;
  void* scales;  // one for every `block` elements of a row, or of 128 rows if `square`
  DType scale_dtype;
  int block, scale_pitch;
  bool square;
  // A scale for each group, or each of a group's rows. Until the last kernel of a call it holds the
  // amax values instead.
  float* group_scale;
  bool group_scale_per_row;
  int64_t group_scale_count;
};

struct Quantization {
  Source source;
  // Ragged rows where `bounds.spans` is set; otherwise a batch of `bounds.groups` matrices of
  // `bounds.rows`.
  Bounds bounds;
  int cols;           // a multiple of 16
  Output outputs[2];  // rowwise and columnwise
  void* plain;
  float* dbias;
  float* tile_sums;  // scratch for dbias, [tiles, cols]
  bool define_dead;

  __host__ __device__ int tiles_per_member() const { return ceil_div(bounds.rows, kTile); }
  __host__ __device__ int tiles() const {
    return bounds.spans ? bounds.tiles() : bounds.groups * tiles_per_member();
  }
};

// MXFP8 for members that follow one another in a flat array, each in its own row-major shape.
struct PackedQuantization {
  Source source;
  const int3* members;  // first tile, then rows and columns in tiles
  int member_count, tiles;
  DType element;
  uint8_t *data[2], *scales[2];  // rowwise and columnwise
  bool swizzle;
};

void launch_quantize(const Quantization& job, cudaStream_t stream);
void launch_quantize_packed(const PackedQuantization& job, cudaStream_t stream);

}  // namespace sgmm

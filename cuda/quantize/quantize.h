// Grouped quantization as the kernels see it.
#pragma once

#include "common/activation.h"
#include "common/groups.h"

namespace sgmm {

enum Axis { kRowwise, kColumnwise };

// The value to quantize: x, activation(x), or with `dy` the gradient with respect to x.
struct Source {
  const void *x, *up, *dy;
  DType dtype;
  Activation activation;
  int x_pitch, dy_pitch;  // `up` has the pitch of `x`
  int up_from;            // the first column of a gated gradient that belongs to `up`
  Gather gather;          // only without an activation
  const float* weights;   // only with `gather`: a factor for each gathered row
  // Optional, the inverse of `gather`: [source rows, rows_per_token], with -1 for no row.
  const int* scatter;
  int rows_per_token;
  // For tokens that arrive as E4M3: their scales, as in a `LocalOutput`.
  const void* scales;
  int block;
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
  bool zero_padding;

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

// An E4M3 result whose scales are powers of two: float32 for blocks of 128, and E8M0 for 32.
struct LocalOutput {
  uint8_t* data;
  void* scales;
  int pitch;  // the columns of the matrix that was quantized
  int block;
};

// The dtype of expert rows before their gate applies. In float16 they could overflow.
constexpr DType ungated_dtype(DType dtype) { return dtype == DType::kF16 ? DType::kF32 : dtype; }

// With h = activation(x, up): the gradient with respect to x and up of gates * h, given `dh`.
struct HiddenGradient {
  enum Value { kOfGateHalf, kOfUpHalf, kHidden };
  static constexpr int kValues = 3;

  // The forms in which one value is wanted.
  struct Sink {
    void* plain;
    int pitch;
    LocalOutput rowwise, columnwise;
  };

  const void *x, *up;
  DType dtype;
  int x_pitch;
  Activation activation;
  Bounds bounds;
  int cols;                // of h; a multiple of 16
  const void* dh;          // in the `ungated_dtype`; null in the epilogue of the GEMM that gives it
  const float* gates;      // one for each row; null stands for ones, with no `gate_sums`
  bool zero_unused_tiles;  // whether unused tiles between the groups become zeros
  bool gate_hidden;        // whether the hidden value is gates * h, or h
  float* gate_sums;        // [rows, strips]: the dot product of h and dh over each 128 columns
  Sink sinks[kValues];
  float *dbias, *tile_sums;

  __host__ __device__ int bias_cols() const { return activation.gated ? 2 * cols : cols; }
};

// Launches the kernels for sorted tokens that `job` has a use for, and returns what is left of it.
Quantization launch_dispatch(Quantization job, cudaStream_t stream);

// Launches the kernel for weights with square blocks, if that is all that `job` asks for.
bool launch_squares(const Quantization& job, cudaStream_t stream);

void launch_hidden_gradient(const HiddenGradient& job, cudaStream_t stream);

// Adds each group's `tile_sums` into `dbias`. `bounds` is as in a `Quantization`.
void launch_sum_tiles(const Bounds& bounds, int cols, const float* tile_sums, float* dbias,
                      cudaStream_t stream);

void launch_quantize(const Quantization& job, cudaStream_t stream);
void launch_quantize_packed(const PackedQuantization& job, cudaStream_t stream);

}  // namespace sgmm

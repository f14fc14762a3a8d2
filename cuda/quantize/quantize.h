// Grouped quantization as the kernels see it.
//
// FP8 tensor cores need an operand's contracted axis to be contiguous, with its scale blocks along
// that axis. A rowwise result keeps the input's layout, for a GEMM that contracts the columns. A
// columnwise result is transposed, for a GEMM that contracts the rows.
#pragma once

#include "common/activation.h"
#include "common/groups.h"

namespace sgmm {

enum Axis { kRowwise, kColumnwise };

// What is quantized: x itself, activation(x, up), or, if `dy` is given, the gradient that flows
// back from `dy` through the activation.
struct Source {
  const void *x, *up, *dy;
  DType dtype;
  Activation activation;
  int x_pitch, dy_pitch;        // `up` has the pitch of `x`
  int up_from;                  // the first column of a gated gradient that belongs to `up`
  Gather gather;                // only without an activation
  const float* router_weights;  // only with `gather`: a factor for each gathered row
  // Optional, the inverse of `gather`: [source rows, rows_per_token], with -1 for no row.
  const int* scatter;
  int rows_per_token;
  // Tokens that are E4M3 already come with scales and a block length, as in a `LocalOutput`.
  const void* scales;
  int block;
  // Float32 values are rounded to bfloat16 as they are read. Only without an activation or a
  // gather.
  bool rounds_to_bf16;

  bool is_activated() const { return activation.family != Activation::Family::kNone; }
};

enum class Rule : int32_t { kPowerOfTwo, kAmax, kTwoLevel };

// One quantized result, whose rows run along the quantized axis.
struct Output {
  void* data;
  DType element;  // bfloat16 stands for upcast values, as in a `LocalOutput`
  Rule rule;
  int pitch;
  void* scales;  // one for every `block` elements of a row, or of 128 rows if `square`
  DType scale_dtype;
  int block, scale_pitch;
  bool square;
  // A scale for each group, or each of a group's rows. In grouped.cu it holds the amax values
  // instead, until the last kernel of a call.
  float* group_scale;
  bool group_scale_per_row;
  int64_t group_scale_count;
  float* amax;  // under `Rule::kAmax`, scratch with the shape of `group_scale`
};

struct Quantization {
  Source source;
  // If `bounds.spans` is set, the input is one ragged matrix. Otherwise it is a batch of
  // `bounds.groups` matrices, each of `bounds.rows` rows.
  Bounds bounds;
  int cols;           // a multiple of 16
  Output outputs[2];  // rowwise and columnwise
  void* plain;        // the value itself, unquantized
  float* dbias;       // its column sums in each group
  float* tile_sums;   // scratch for dbias, [tiles, cols]
  bool zero_padding;
  bool swizzled;  // the outputs lie as common/swizzle.h describes
  // Under `Rule::kAmax`, scratch of `scratch_words`: 2 + 2 * items() counters, and then the
  // outputs' `amax`. With a gather, a word for each token follows.
  unsigned* counters;
  int64_t scratch_words;
  float* token_amax;

  __host__ __device__ bool zeroes_dead_rows() const { return zero_padding && bounds.spans; }
  __host__ __device__ int tiles_per_matrix() const { return ceil_div(bounds.rows, kTile); }
  __host__ __device__ int tiles() const {
    return bounds.spans ? bounds.tiles() : bounds.groups * tiles_per_matrix();
  }
  __host__ __device__ int64_t items() const { return int64_t{tiles()} * ceil_div(cols, kTile); }
};

// MXFP8 quantization of a batch of matrices with different shapes. They are packed one after
// another in a flat array, each row-major, and each a whole number of 128 x 128 tiles.
struct PackedQuantization {
  Source source;
  const int3* matrices;  // for each: its first tile, and its rows and columns in tiles
  int matrix_count, tiles;
  DType element;
  uint8_t *data[2], *scales[2];  // rowwise and columnwise
  bool swizzle;
};

// An E4M3 result whose scales are local: each depends on its own block alone, so one pass suffices.
// They are powers of two, stored as float32 for blocks of 128 and as E8M0 for blocks of 32.
struct LocalOutput {
  uint8_t* data;
  void* scales;
  int pitch;  // the columns of the matrix that was quantized
  int block;

  // Without scales, `data` holds the values in bfloat16, as upcast_codes.cuh explains.
  __host__ __device__ bool is_upcast() const { return data && !scales; }
};

// The dtype of an expert's rows before their router weight applies. In float16 they could overflow.
constexpr DType unweighted_dtype(DType dtype) { return dtype == DType::kF16 ? DType::kF32 : dtype; }

// The backward pass through the router weights and the activation. With h = activation(x, up), and
// `dh` the gradient of router_weights * h, it gives the gradients of x and of up. It also gives h
// again, which the down projection's wgrad needs.
struct HiddenGradient {
  enum Value { kGateGradient, kUpGradient, kHidden };
  static constexpr int kValues = 3;

  // The forms in which one of the three values is stored. Each is null if it is not wanted.
  struct Result {
    void* plain;  // the value itself, unquantized
    int pitch;
    LocalOutput rowwise, columnwise;
  };

  const void *x, *up;
  DType dtype;
  int x_pitch;
  Activation activation;
  Bounds bounds;
  int cols;                     // of h; a multiple of 16
  const void* dh;               // in the `unweighted_dtype`; null if a GEMM's epilogue supplies it
  const float* router_weights;  // one for each row; null stands for ones
  bool weigh_hidden;            // whether router_weights * h is stored in place of h
  float* router_weight_grads;   // [rows, cols / 128]: h . dh over each 128 columns
  Result results[kValues];
  float *dbias, *tile_sums;

  __host__ __device__ int bias_cols() const { return activation.gated ? 2 * cols : cols; }
};

// Each of these launches the kernels of its file for the outputs that they can write, and returns
// `job` without those.
Quantization launch_dispatch(Quantization job, cudaStream_t stream);
Quantization launch_amax_rows(Quantization job, cudaStream_t stream);
Quantization launch_amax_groups(Quantization job, cudaStream_t stream);

// Launches the kernel of weights.cu, and returns true, if it can do all of `job`.
bool launch_weights(const Quantization& job, cudaStream_t stream);

// Launches the kernel of swizzled.cu, which only a build with SGMM_BLACKWELL has.
[[gnu::weak]] void launch_swizzling(const Quantization& job, cudaStream_t stream);

void launch_hidden_gradient(const HiddenGradient& job, cudaStream_t stream);

// Adds each group's `tile_sums` into `dbias`. `bounds` is as in a `Quantization`.
void launch_sum_tiles(const Bounds& bounds, int cols, const float* tile_sums, float* dbias,
                      cudaStream_t stream);

void launch_quantize(const Quantization& job, cudaStream_t stream);
void launch_quantize_packed(const PackedQuantization& job, cudaStream_t stream);

}  // namespace sgmm

// The streaming GEMM, for so few tokens that a call is little more than a read of its weights. It
// can also route, quantize and activate, so that two of them and a combination make a layer.
#pragma once

#include "gemm/problem.h"

namespace sgmm {

// Each CTA counts every group's rows in shared memory, and keeps the ids there.
constexpr int kMostStreamedGroups = 2048, kMostStreamedChoices = 4096;

// As a `GroupVector`, in float32, bfloat16 or float16.
struct Bias {
  const void* values;
  DType dtype;
  int group_stride, row_stride;
};

struct StreamedWeights {
  Operand b;
  Bias bias;
  int first_row;  // of `b`, for the up half of a joined weight
};

// out = activation(a @ b.T + bias), which rounds to `out_dtype` before the activation too.
struct StreamedGemm {
  Operand a;
  int token_block;             // if not 0, quantizes `a` to E4M3 in blocks of 128 or 32
  StreamedWeights weights[2];  // gate and up, or the same twice
  Activation activation;
  Bounds bounds;
  // In place of the spans of `bounds`: the group of each row of `out`, or any other number.
  const int* ids;
  int rows_per_token;  // row i of `out` comes from row i / rows_per_token of `a`
  void* out;
  DType out_dtype;
  int cols, out_pitch;
  void* scratch;  // of `streamed_scratch_words`, against quantized weights
  bool accumulate, zero_padding;
  bool chained;  // whether the previous kernel is a streaming GEMM, whose result is `a`
};

// Whether the kernel has these operands' formats and layouts, and room for their groups.
bool can_stream(const Operand& a, const Operand& b);

// Room for converted tokens.
int64_t streamed_scratch_words(int rows, int k);

void launch_streamed(const StreamedGemm& gemm, cudaStream_t stream);

}  // namespace sgmm

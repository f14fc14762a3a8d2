// The streaming GEMM, for so few tokens that its time goes into reading the weights. It can also
// route, quantize and activate, so that two of them and a combination make a whole layer.
#pragma once

#include "gemm/problem.h"

namespace sgmm {

// These are limited because each CTA keeps every group's size, and every expert id, in shared
// memory.
constexpr int kMaxStreamedGroups = 2048, kMaxStreamedChoices = 4096;

// out = activation(a @ b.T + bias), which rounds to `out_dtype` before the activation too.
struct StreamedGemm {
  Operand a;
  int token_block;           // if not 0, quantizes `a` to E4M3 in blocks of 128 or 32
  WeightColumns weights[2];  // gate and up, or the same twice
  Activation activation;
  Bounds bounds;
  // If given, this replaces `bounds.spans`, and the rows are unsorted: `ids[i]` is the group of row
  // i of `out`. A row whose id names no group is skipped.
  const int* ids;
  int rows_per_token;  // row i of `out` comes from row i / rows_per_token of `a`
  void* out;
  DType out_dtype;
  int cols, out_pitch;
  void* scratch;  // `streamed_scratch_words` long; only quantized weights need it
  bool accumulate, zero_padding;
  bool chained;  // whether the previous kernel is a streaming GEMM, whose result is `a`
};

// Whether the kernel supports these operands' formats and layouts, and their number of groups.
bool can_stream(const Operand& a, const Operand& b);

// The size of the scratch buffer, which holds the converted tokens.
int64_t streamed_scratch_words(int rows, int k);

void launch_streamed(const StreamedGemm& gemm, cudaStream_t stream);

}  // namespace sgmm

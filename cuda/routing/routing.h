// Sorting a layer's choices by expert, and combining the experts' rows, as the kernels see them.
#pragma once

#include "common/groups.h"

namespace sgmm {

// A stable sort of `count` choices, `per_token` for each token, by their expert.
struct Sort {
  const int* ids;  // an id that names no expert gets no row
  int count, per_token, experts;
  int* row_of_choice;                 // -1 for a choice without a row
  int *choice_of_row, *token_of_row;  // 0 after the last live row
  int2* bounds;
  int* scratch;
};

// out[t] = the sum over j of gates[t, j] * rows[row_of_choice[t, j]], added in order in float32.
struct Combination {
  const void* rows;
  DType dtype;
  int row_count, cols;       // `cols` is a multiple of 8
  const int* row_of_choice;  // a choice outside the rows adds nothing
  const void* gates;         // null stands for ones
  DType gates_dtype;
  int tokens, per_token;
  void* out;
  DType out_dtype;
  // If not 0, `row_of_choice` holds ids, and a choice of one of this many experts has the row of
  // its own index. The previous kernel may then have written only `rows`.
  int experts;
};

int64_t sort_scratch_words(int count, int experts);
void launch_sort(const Sort& sort, cudaStream_t stream);
void launch_combine(const Combination& job, cudaStream_t stream);

}  // namespace sgmm

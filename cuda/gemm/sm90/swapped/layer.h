// A whole layer on few tokens, from the swapped GEMM: pack, up and down, chained by PDL.
#pragma once

#include "gemm/stream/stream.h"

namespace sgmm::sm90 {

// Whether it has a GEMM for these weights, and for bfloat16 tokens with this `token_block`.
bool swapped_layer_takes(int token_block, const WeightColumns& weights);

// The scratch for `rows` sorted rows of `k` elements, which become hidden rows of `width`.
int64_t swapped_layer_words(int rows, int groups, int k, int width);

// Computes what two streaming GEMMs would, but needs no `up.out`. With ids, `down.out` gets sorted
// rows, and the result is the row of each choice. It is written before `down` starts.
const int* launch_swapped_layer(const StreamedGemm& up, const StreamedGemm& down,
                                cudaStream_t stream);

}  // namespace sgmm::sm90

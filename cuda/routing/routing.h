// The router, the sort of its choices by expert, and the combination of the experts' rows.
//
// A choice is one entry of the router's [tokens, per_token] expert ids. Sorting gives each choice a
// row, so that each expert's rows are consecutive. For two tokens and three experts:
//   ids            2 0 | 0 1        choice_of_row  1 2 3 0
//   row_of_choice  3 0 | 1 2        token_of_row   0 1 1 0
//   bounds         [0, 2) [2, 3) [3, 4)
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

// out[t] = the sum over j of router_weights[t, j] * rows[row_of_choice[t, j]], added in order in
// float32.
struct Combination {
  const void* rows;
  DType dtype;
  int row_count, cols;         // `cols` is a multiple of 8
  const int* row_of_choice;    // a choice outside the rows adds nothing
  const void* router_weights;  // null stands for ones
  DType router_weights_dtype;
  int tokens, per_token;
  void* out;
  DType out_dtype;
  bool chained;  // whether it may start early, since the previous kernel writes no input but `rows`
  // This is 0 unless the rows are unsorted, as the streaming GEMM leaves them. Then it is the
  // number of experts, `row_of_choice` holds expert ids, and choice i has row i if its id is valid.
  int experts;
};

enum class Scoring : int32_t { kSoftmax, kSigmoid, kSqrtSoftplus };

constexpr int kMostRoutedExperts = 1024;

// Chooses each token's `k` best experts by the scores of its logits, and weights them.
struct Router {
  const void* logits;  // [tokens, experts]
  DType dtype;
  int tokens, experts, k;
  const float* bias;    // optional; added to the scores for the choice alone
  const int* replayed;  // optional; [tokens, k] ids that are used in place of the choice
  const int* mask;      // optional; a token with 0 here gets ids of -1 and weights of 0
  Scoring scoring;
  // Unless `groups` is 0, only the experts of the `top_groups` best groups can be chosen. A group
  // is worth the sum of its `group_best` best scores.
  int groups, top_groups, group_best;
  bool normalize;  // whether a token's weights are divided by their sum
  float scale;
  int shared;  // every token also gets this many ids from `experts` on, with weights of 1
  int* ids;    // [tokens, k + shared], best first
  float* weights;
};

// Sums over the live tokens, which are those with a valid id and a logit above minus infinity.
struct LoadSums {
  int* counts;    // how often each expert was chosen
  float* shares;  // each expert's scores, after each token's were divided by their sum
  int* live_tokens;
};

// What the balance loss and its derivative need of a routing.
struct Balance {
  const void* logits;  // [tokens, experts]
  DType dtype;
  int tokens, experts, k;
  const int* ids;  // [tokens, k]
  Scoring scoring;
  LoadSums sums;
  // A live token's share of an expert is exp(log score - largest) * inverse. Others have zeros.
  float *largest, *inverse;
  float *slopes, *loss;  // the loss is the sum of each expert's slope times its shares
  int* scratch;
};

void launch_route(const Router& router, cudaStream_t stream);
int64_t balance_scratch_words(int tokens, int experts);
void launch_balance(const Balance& job, cudaStream_t stream);
int64_t sort_scratch_words(int count, int experts);
void launch_sort(const Sort& sort, cudaStream_t stream);
void launch_combine(const Combination& job, cudaStream_t stream);

}  // namespace sgmm

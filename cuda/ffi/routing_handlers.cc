// The handlers of the router, of its balance loss, of the sort by expert and of the combination.
#include "common/errors.h"
#include "ffi/handlers.h"
#include "routing/routing.h"

namespace sgmm {

using enum DType;

static Scoring read_scoring(const Call& call) {
  return call.choice<Scoring>("scoring", {"softmax", "sigmoid", "sqrtsoftplus"});
}

std::string_view run_route(const Call& call, cudaStream_t stream) {
  const Buffer& logits = call.get("logits").expect({kF32, kBF16, kF16}, {-1, -1});
  const int tokens = logits.shape[0], experts = logits.shape[1];
  const Buffer& ids = call.get("ids").expect({kS32}, {tokens, -1});
  const int shared = call.attribute<int32_t>("shared");
  require(0 <= shared && shared <= ids.shape[1], "'ids' must have room for the shared experts");
  const int k = ids.shape[1] - shared;
  const Router router{logits.data,
                      logits.dtype,
                      tokens,
                      experts,
                      k,
                      call.optional<float>("bias", {kF32}, {experts}),
                      call.optional<int>("replayed", {kS32}, {tokens, k}),
                      call.optional<int>("mask", {kS32}, {tokens}),
                      read_scoring(call),
                      call.attribute<int32_t>("groups"),
                      call.attribute<int32_t>("top_groups"),
                      call.attribute<int32_t>("group_best"),
                      call.attribute<bool>("normalize"),
                      call.attribute<float>("scale"),
                      shared,
                      ids.as<int>(),
                      call.get("router_weights").expect({kF32}, {tokens, k + shared}).as<float>()};
  require(k <= experts && experts <= kMostRoutedExperts, "the router has too many experts");
  if (router.groups != 0) {
    require(router.groups > 0 && experts % router.groups == 0 && router.top_groups > 0 &&
                router.top_groups <= router.groups && router.group_best <= experts / router.groups,
            "'groups' must divide the experts, and hold 'top_groups' and 'group_best'");
  }
  call.require_all_read();
  launch_route(router, stream);
  return "route";
}

std::string_view run_balance(const Call& call, cudaStream_t stream) {
  const Buffer& logits = call.get("logits").expect({kF32, kBF16, kF16}, {-1, -1});
  const int tokens = logits.shape[0], experts = logits.shape[1];
  require(experts <= kMostRoutedExperts, "the router has too many experts");
  const Buffer& ids = call.get("ids").expect({kS32}, {tokens, -1});
  const Balance job{
      logits.data,
      logits.dtype,
      tokens,
      experts,
      ids.shape[1],
      ids.as<int>(),
      read_scoring(call),
      {call.get("counts").expect({kS32}, {experts}).as<int>(),
       call.get("shares").expect({kF32}, {experts}).as<float>(),
       call.get("live_tokens").expect({kS32}, {1}).as<int>()},
      call.get("largest").expect({kF32}, {tokens}).as<float>(),
      call.get("inverse").expect({kF32}, {tokens}).as<float>(),
      call.get("slopes").expect({kF32}, {experts}).as<float>(),
      call.get("loss").expect({kF32}, {1}).as<float>(),
      call.get("scratch").expect({kS32}, {balance_scratch_words(tokens, experts)}).as<int>()};
  call.require_all_read();
  launch_balance(job, stream);
  return "balance";
}

std::string_view run_sort(const Call& call, cudaStream_t stream) {
  const Buffer& ids = call.get("ids").expect({kS32}, {-1, -1});
  const Buffer& bounds = call.get("bounds").expect({kS32}, {-1, 2});
  const int64_t count = int64_t{ids.shape[0]} * ids.shape[1];
  require(count <= kLongestAxis && bounds.shape[0] <= (1 << 24),
          "the sort has too many choices or experts");
  const int64_t scratch = sort_scratch_words(count, bounds.shape[0]);
  const Sort sort{ids.as<int>(),
                  int(count),
                  ids.shape[1],
                  bounds.shape[0],
                  call.get("row_of_choice").expect({kS32}, {ids.shape[0], ids.shape[1]}).as<int>(),
                  call.get("choice_of_row").expect({kS32}, {count}).as<int>(),
                  call.get("token_of_row").expect({kS32}, {count}).as<int>(),
                  bounds.as<int2>(),
                  call.get("scratch").expect({kS32}, {scratch}).as<int>()};
  call.require_all_read();
  launch_sort(sort, stream);
  return "sort";
}

std::string_view run_combine(const Call& call, cudaStream_t stream) {
  const Buffer& rows = call.get("rows").expect({kF32, kBF16, kF16}, {-1, -1});
  const Buffer& choices = call.get("row_of_choice").expect({kS32}, {-1, -1});
  const int cols = rows.shape[1], tokens = choices.shape[0], per_token = choices.shape[1];
  require(cols % 8 == 0, "'rows' must be a multiple of 8 wide");
  require(int64_t{tokens} * per_token <= kLongestAxis, "the combination has too many choices");
  const Buffer& out = call.get("out").expect({kF32, kBF16, kF16}, {tokens, cols});
  const Combination job{rows.data,
                        rows.dtype,
                        rows.shape[0],
                        cols,
                        choices.as<int>(),
                        call.optional("router_weights", {kF32}, {tokens, per_token}),
                        kF32,
                        tokens,
                        per_token,
                        out.data,
                        out.dtype};
  call.require_all_read();
  launch_combine(job, stream);
  return "combine";
}

}  // namespace sgmm

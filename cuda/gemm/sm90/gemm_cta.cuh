// A CTA whose wgmmas read both operands from shared memory: stages, a mainloop and an epilogue.
#pragma once

#include "gemm/sm90/store_epilogue.cuh"

namespace sgmm::sm90 {

template <class Mainloop, class Epilogue = StoreEpilogue<typename Mainloop::Shape>>
class GemmCta {
  using Shape = typename Mainloop::Shape;
  using OperandStages = typename Mainloop::OperandStages;

 public:
  using Order = typename OperandStages::Order;
  static constexpr int kWarpgroups = Shape::kWarpgroups + Epilogue::kWarpgroups;
  static constexpr int kClusterSize = Shape::kClusterSize;
  static constexpr int kRows = Shape::kRows, kCols = Shape::kCols;
  static constexpr bool kDecode = false, kStepScales = OperandStages::Scales::kPresent;
  static constexpr bool kRelaying = requires { &OperandStages::relay; };
  static constexpr int kConverterRegisters = OperandStages::kConverterRegisters;
  // Producers that gather or transpose need more registers.
  static constexpr int kProducerRegisters = kConverterRegisters ? 32
                                            : kRelaying         ? 56
                                            : kWarpgroups == 2  ? 40
                                                                : 32;

  static void launch(const Gemm& gemm, cudaStream_t stream, const Passes* passes = nullptr) {
    StageParams params{{OperandStages::map_a(gemm), OperandStages::map_b(gemm, 0), {}, gemm}};
    params.passes = passes;
    if (gemm.low_rank.present()) {
      require(OperandStages::kAddsLowRank, "this kernel takes no low-rank addend");
      OperandStages::map_low_rank(params);
    }
    if (gemm.halves == Halves::kBAlongN || gemm.halves == Halves::kBAlongK) {
      params.second_half = OperandStages::map_b(gemm, 1);
    }
    launch_persistent<GemmCta>(Epilogue::complete(params), stream);
  }

  __device__ static Tile described(const StageParams& params, const Tile& tile, int first_col)
    requires requires { &OperandStages::described; }
  {
    return OperandStages::described(params, tile, first_col);
  }

  __device__ void init() {
    stages_.init();
    epilogue_.init();
  }

  __device__ void load_operands(const StageParams& params, auto& queue) {
    typename OperandStages::State state;
    queue.for_each([&](const Tile& tile) { stages_.load(operands_, params, tile, state); });
  }

  __device__ void load_scales(const auto& params, auto& queue) {
    typename OperandStages::State stage_state;
    PipelineState<1> epilogue_state;
    queue.for_each([&](const Tile& tile) {
      stages_.load_scales(operands_, params, tile, stage_state);
      epilogue_.prepare(params, tile, epilogue_state);
    });
  }

  __device__ void relay(const Params& params, auto& queue)
    requires kRelaying
  {
    typename OperandStages::State state;
    queue.for_each([&](const Tile& tile) { stages_.relay(operands_, params.gemm, tile, state); });
  }

  __device__ void convert(const Params& params, auto& queue) {
    typename OperandStages::State state;
    queue.for_each([&](const Tile& tile) { stages_.convert(operands_, params.gemm, tile, state); });
  }

  __device__ void consume(const auto& params, auto& queue, int warp) {
    if constexpr (Epilogue::kWarpgroups > 0) {
      if (warp >= Shape::kWarps) return epilogue_.run(params, results_, queue);
    }
    typename OperandStages::State stage_state;
    PipelineState<1> epilogue_state;
    typename Epilogue::PendingStore pending{};
    // A tile's TMA store is issued during the next tile's first wgmmas.
    const auto issue_store = [&] { epilogue_.issue_store(pending, results_, params, warp); };
    queue.for_each([&](const Tile& tile) {
      typename Shape::Accumulator acc[Shape::kSlabsEach] = {};
      with_constant<Shape::kSlabsEach>(
          warp_uniform(Shape::live_slabs(warp, tile.rows)), [&](auto live) {
            Mainloop::template run<live.value>(acc, stages_, operands_, tile, warp, stage_state,
                                               issue_store);
          });
      if constexpr (OperandStages::kAddsLowRank) {
        stages_.add_low_rank(acc, operands_, params.gemm, warp, stage_state);
      }
      pending = epilogue_.finish(acc, results_, params.gemm, tile, warp, epilogue_state);
    });
    issue_store();
    Epilogue::wait_for_stores();
  }

 private:
  // Calls `function` with `value` as a constant, since a branch inside the mainloop would keep its
  // wgmmas from overlapping.
  template <int kMax, class Function>
  __device__ static void with_constant(int value, Function function) {
    if constexpr (kMax > 0) {
      if (value < kMax) return with_constant<kMax - 1>(value, function);
    }
    function(std::integral_constant<int, kMax>());
  }

  // Swizzled boxes need 1024-byte alignment, so they come first.
  typename OperandStages::Buffers operands_[Shape::kStages];
  typename Epilogue::Buffers results_;
  OperandStages stages_;
  Epilogue epilogue_;
};

}  // namespace sgmm::sm90

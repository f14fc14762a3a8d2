// A block that multiplies both operands from shared memory: stages, a main loop and an epilogue.
#pragma once

#include "gemm/sm90/store_epilogue.cuh"

namespace sgmm::sm90 {

template <class Loop>
class MatmulBlock {
  using Shape = typename Loop::Shape;
  using OperandStages = typename Loop::OperandStages;

 public:
  static constexpr int kWarpgroups = Shape::kWarpgroups, kClusterBlocks = Shape::kClusterBlocks;
  static constexpr int kRows = Shape::kRows, kCols = Shape::kCols;
  static constexpr bool kDecoding = false, kStepScales = OperandStages::Scales::kPresent;

  static void launch(const Product& product, cudaStream_t stream) {
    launch_persistent<MatmulBlock>({OperandStages::map_a(product), OperandStages::map_b(product),
                                    Epilogue<Shape>::map_out(product), product},
                                   stream);
  }

  __device__ void init() {
    stages_.init();
    epilogue_.init();
  }

  __device__ void load_operands(const Params& params, auto& queue) {
    typename OperandStages::Position at;
    queue.for_each([&](const Tile& tile) { stages_.load(operands_, params, tile, at); });
  }

  __device__ void load_words(const Params& params, auto& queue) {
    typename OperandStages::Position stage_at;
    Cursor<1> terms_at;
    queue.for_each([&](const Tile& tile) {
      if constexpr (OperandStages::Scales::kPresent) stages_.load_scales(params, tile, stage_at);
      epilogue_.load_terms(params.product, tile, terms_at);
    });
  }

  __device__ void multiply(const Params& params, auto& queue, int warp) {
    typename OperandStages::Position stage_at;
    Cursor<1> terms_at;
    typename Epilogue<Shape>::Unsent unsent{};
    const auto send = [&] { epilogue_.send(unsent, results_, params.out, warp); };
    queue.for_each([&](const Tile& tile) {
      typename Shape::Sums sums[Shape::kSlabsEach] = {};
      with_constant<Shape::kSlabsEach>(uniform(Shape::live_slabs(warp, tile.rows)), [&](auto live) {
        Loop::template run<live.value>(sums, stages_, operands_, tile, warp, stage_at, send);
      });
      unsent = epilogue_.finish(sums, results_, params.product, tile, warp, terms_at);
    });
    send();
    Epilogue<Shape>::drain();
  }

 private:
  // A branch inside the main loop would keep its instructions from overlapping.
  template <int kMost, class Function>
  __device__ static void with_constant(int value, Function function) {
    if constexpr (kMost > 0) {
      if (value < kMost) return with_constant<kMost - 1>(value, function);
    }
    function(std::integral_constant<int, kMost>());
  }

  // Swizzled boxes need 1024-byte alignment, so they come first.
  typename OperandStages::Buffers operands_[Shape::kStages];
  typename Epilogue<Shape>::Buffers results_;
  OperandStages stages_;
  Epilogue<Shape> epilogue_;
};

}  // namespace sgmm::sm90

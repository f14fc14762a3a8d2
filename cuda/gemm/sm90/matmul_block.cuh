// A block that multiplies both operands from shared memory: stages, a main loop and an epilogue.
#pragma once

#include "gemm/sm90/epilogue.cuh"
#include "gemm/sm90/turns.cuh"

namespace sgmm::sm90 {

template <class Loop>
class MatmulBlock {
  using Shape = typename Loop::Shape;
  using OperandStages = typename Loop::OperandStages;

 public:
  static constexpr int kWarpgroups = Shape::kWarpgroups, kClusterBlocks = Shape::kClusterBlocks;
  static constexpr int kRows = Shape::kRows, kCols = Shape::kCols;
  using Queue = TileQueue<kRows, kCols, kClusterBlocks>;

  static void launch(const Product& product, cudaStream_t stream) {
    Params params{OperandStages::map_a(product), OperandStages::map_b(product),
                  Epilogue<Shape>::map_out(product), product};
    if constexpr (OperandStages::Scales::kPresent) {
      params.scales = arrange_scales(product, stream);
    } else {
      zero_tile_counter(product, stream);
    }
    launch_persistent<MatmulBlock>(params, stream);
  }

  __device__ void init() {
    stages_.init();
    epilogue_.init();
  }

  __device__ void load_operands(const Params& params, Queue& queue) {
    typename OperandStages::Position at;
    queue.for_each([&](const Tile& tile) { stages_.load(operands_, params, tile, at); });
  }

  __device__ void load_words(const Product& product, Queue& queue) {
    Cursor<1> at;
    queue.for_each([&](const Tile& tile) { epilogue_.load_terms(product, tile, at); });
  }

  __device__ void multiply(const Params& params, Queue& queue, int warp) {
    typename OperandStages::Position stage_at;
    Cursor<1> terms_at;
    Turns<kWarpgroups>::begin(warp);
    queue.for_each([&](const Tile& tile) {
      typename Shape::Sums sums[Shape::kSlabsEach] = {};
      with_constant<Shape::kSlabsEach>(uniform(Shape::live_slabs(warp, tile.rows)), [&](auto live) {
        Loop::template run<live.value>(sums, stages_, operands_, tile, warp, stage_at);
      });
      epilogue_.finish(sums, results_, params, tile, warp, terms_at);
    });
    Turns<kWarpgroups>::end(warp);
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

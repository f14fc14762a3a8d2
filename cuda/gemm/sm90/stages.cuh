// The pipeline of operand stages, for kernels whose wgmmas read both operands from shared memory.
#pragma once

#include "gemm/sm90/operand_map.h"
#include "gemm/sm90/stage_scales.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace sgmm::sm90 {

// How a CTA's tile is cut. Slab s belongs to warpgroup s % kWarpgroups, so that a group's short
// last tile is shared evenly; slabs past its end are neither loaded nor multiplied.
template <int kWarpgroups_, int kSlabsEach_, int kCols_, int kStages_>
struct Shape {
  static constexpr int kWarpgroups = kWarpgroups_, kSlabsEach = kSlabsEach_;
  static constexpr int kCols = kCols_, kStages = kStages_;
  static constexpr int kWarps = 4 * kWarpgroups, kSlabs = kWarpgroups * kSlabsEach;
  static constexpr int kRows = kSlabs * kSlabRows;
  static constexpr int kClusterSize = 2;

  using Accumulator = float[kCols / 2];

  __device__ static int slab_of(int warp, int own) { return own * kWarpgroups + warp / 4; }
  __device__ static int first_row(int warp, int own) {
    return slab_of(warp, own) * kSlabRows + warp % 4 * 16;
  }
  __device__ static int live_slabs(int warp, int rows) {
    return (ceil_div(rows, kSlabRows) + kWarpgroups - 1 - warp / 4) / kWarpgroups;
  }
};

// Three warpgroups keep the tensor cores busiest. Two have registers for a second slab, which
// shares the column scales that shared memory is too slow to deliver twice.
using ThreeSlabs = Shape<3, 1, 128, 4>;
using FourSlabs = Shape<2, 2, 128, 3>;

// A wgmma, with the size and layout of its elements.
template <class Op_, int kElementBytes, bool kAMnMajor_ = false, bool kBMnMajor_ = false>
struct Instruction {
  using Op = Op_;
  static constexpr bool kAMnMajor = kAMnMajor_, kBMnMajor = kBMnMajor_;
  static constexpr int kStageK = kBoxWidthBytes / kElementBytes;
};

template <class Shape_, class Instruction, Scaling kScaling_>
class Stages {
 public:
  using Shape = Shape_;
  static constexpr Scaling kScaling = kScaling_;
  using Position = PipelineState<Shape::kStages>;
  using Scales = StageScales<Shape, kScaling>;
  static constexpr int kStageK = Instruction::kStageK;

  static CUtensorMap map_a(const Gemm& gemm) { return map(gemm, gemm.a, kSlabRows); }

  // The map of `b`, or if it lies in two arrays of the first or the second.
  static CUtensorMap map_b(const Gemm& gemm, int half) {
    Operand b = gemm.b;
    if (gemm.halves == Halves::kOfBAlongN) b.rows /= 2;
    if (gemm.halves == Halves::kOfBAlongK) b.k /= 2;
    if (half == 1) b.data = gemm.second_half;
    return map(gemm, b, Instruction::kBMnMajor ? kStageK : Shape::kCols);
  }

  struct Buffers {
    uint8_t a[Shape::kSlabs][kBoxBytes];
    uint8_t b[Shape::kCols / kSlabRows][kBoxBytes];
  };

  __device__ void init(int relays = 0) {
    pipeline_.init(1 + Scales::kPresent + relays, Shape::kWarps, Shape::kWarps);
  }

  // Loads a tile's stages, from one producer warp.
  __device__ void load(Buffers* buffers, const Params& params, const Tile tile, Position& at) {
    const int bytes = ceil_div(tile.rows, kSlabRows) * kBoxBytes + sizeof(Buffers::b);
#pragma unroll 1
    for (int pass = 0; pass < passes_of(tile); ++pass) {
      const PlanePairs& pairs = params.gemm.plane_pairs;
      const int a_plane = kTakesPlanes ? pairs.a[pass] : 0,
                b_plane = kTakesPlanes ? pairs.b[pass] : 0;
#pragma unroll 1
      for (int k = 0; k < tile.k; k += kStageK, at.advance()) {
        Barrier& full = pipeline_.full[at.stage];
        pipeline_.wait_empty(at);
        if (!elect_one()) continue;
        full.arrive_expect_tx(bytes);
        load_b(buffers[at.stage], params, tile, k, full, b_plane);
        load_a(buffers[at.stage], params, tile, k, full, a_plane);
      }
    }
  }

  // For another warp, since one could barely start a stage's copies as fast as it is multiplied.
  __device__ void load_scales(Buffers*, const Params& params, const Tile& tile, Position& at) {
    if constexpr (Scales::kPresent) {
      const typename Scales::Source source(params, tile);
#pragma unroll 1
      for (int step = 0, steps = steps_of(tile); step < steps; ++step, at.advance()) {
        pipeline_.wait_empty(at);
        if (elect_one()) source.load(scales_[at.stage], pipeline_.full[at.stage], params, step);
      }
    }
  }

  __device__ static int steps_of(const Tile& tile) {
    return uniform(ceil_div(tile.k, kStageK) * passes_of(tile));
  }

  __device__ const Scales& scales(int stage) const { return scales_[stage]; }
  __device__ void wait(Position at) { pipeline_.wait_full(at); }
  __device__ void release(int stage) { pipeline_.release_to_peer(stage); }

  // Issues the wgmmas of one slab over one stage.
  __device__ static void start(typename Shape::Accumulator& acc, bool accumulate,
                               const Buffers* buffers, int stage, int slab) {
    const int boxes = stage * int(sizeof(Buffers) / kBoxBytes);
#pragma unroll
    for (int step = 0; step < kStepsPerBox; ++step) {
      mma<typename Instruction::Op>(
          acc, accumulate || step > 0,
          smem_descriptor<Instruction::kAMnMajor>(buffers, boxes + slab, step),
          smem_descriptor<Instruction::kBMnMajor>(buffers, boxes + Shape::kSlabs, step));
    }
  }

 protected:
  static constexpr bool kTakesPlanes = kStageK == kBoxWidthBytes / 2;

  __device__ static int passes_of(const Tile& tile) { return kTakesPlanes ? tile.passes : 1; }

  // The CTAs of a cluster take turns to multicast the slabs of `a`. For one thread.
  __device__ static void load_a(Buffers& smem, const Params& params, const Tile& tile, int k,
                                Barrier& full, int plane) {
    const int slabs = ceil_div(tile.rows, kSlabRows), rank = blockIdx.x % Shape::kClusterSize;
    const Path<Instruction::kAMnMajor> a(params.gemm, params.gemm.a, tile,
                                         tile.row + rank * kSlabRows, 0, plane);
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; slab += Shape::kClusterSize) {
      if (rank + slab >= slabs) break;
      tma_load_multicast<Shape::kClusterSize>(smem.a[rank + slab], params.a, a.at(k, slab), full);
    }
  }

  // For one thread.
  __device__ static void load_b(Buffers& smem, const Params& params, const Tile& tile, int k,
                                Barrier& full, int plane = 0) {
    const Gemm& gemm = params.gemm;
    const int skipped_cols =
        gemm.halves == Halves::kOfBAlongN && tile.col >= gemm.b.rows / 2 ? gemm.b.rows / 2 : 0;
    const int skipped_k = gemm.halves == Halves::kOfBAlongK && k >= gemm.b.k / 2 ? gemm.b.k / 2 : 0;
    const CUtensorMap& map = skipped_cols + skipped_k ? params.second_half : params.b;
    const Path<Instruction::kBMnMajor> b(gemm, gemm.b, tile, tile.col - skipped_cols, tile.group,
                                         plane);
#pragma unroll
    for (int box = 0; box < (Instruction::kBMnMajor ? Shape::kCols / kSlabRows : 1); ++box) {
      tma_load(smem.b[box], map, b.at(k - skipped_k, box), full);
    }
  }

  // An operand's tensor map. In wgrad, rows of a plain matrix that lie past a group's end must read
  // as zeros, since 0 * NaN is NaN. So its map has a middle axis of one stage's K that overlaps the
  // outermost axis: a box that starts n short of that axis's beginning gets n zero rows from TMA.
  static CUtensorMap map(const Gemm& gemm, const Operand& operand, int box_rows) {
    if (gemm.grouping == Grouping::kM || operand.layout != Layout::kMnMajor) {
      return map_operand(operand, kBoxWidthBytes, box_rows);
    }
    return make_tensor_map(operand.data, operand.dtype,
                           {operand.rows, kStageK, int64_t{operand.planes} * operand.k},
                           {operand.rows, operand.rows}, kBoxWidthBytes, kStageK);
  }

  // The TMA coordinates of one operand's boxes along a tile's K.
  template <bool kMnMajor>
  class Path {
   public:
    __device__ Path(const Gemm& gemm, const Operand& operand, const Tile& tile, int row, int matrix,
                    int plane)
        : k_grouped_(gemm.grouping == Grouping::kK),
          row_(row),
          outermost_(!k_grouped_ ? matrix
                     : kMnMajor  ? tile.k_start
                                 : first_tile(tile.group, tile.k_start)),
          last_whole_(tile.k - kStageK) {
      outermost_ += plane * (k_grouped_ && kMnMajor ? operand.k : operand.batch);
    }

    __device__ int3 at(int k, int slab) const {
      const int row = row_ + slab * kSlabRows;
      if (kMnMajor) {
        return k_grouped_ ? int3{row, min(last_whole_ - k, 0), outermost_ + k}
                          : int3{row, k, outermost_};
      }
      const unsigned in_tiles = k_grouped_ ? k & -kTile : 0;
      return {int(k - in_tiles), row, int(outermost_ + in_tiles / kTile)};
    }

   private:
    bool k_grouped_;
    int row_, outermost_, last_whole_;
  };

  Scales scales_[Shape::kStages];
  Pipeline<Shape::kStages> pipeline_;
};

}  // namespace sgmm::sm90

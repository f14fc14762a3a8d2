// The ring of operand stages, for kernels that multiply both operands from shared memory.
#pragma once

#include "gemm/sm90/stage_scales.cuh"
#include "gemm/sm90/tensor_map.h"
#include "gemm/sm90/wgmma.cuh"

namespace sgmm::sm90 {

// How a block's tile is cut. Slab s belongs to warpgroup s % kWarpgroups, so that a group's short
// last tile is shared evenly; slabs past its end are neither loaded nor multiplied.
template <int kWarpgroups_, int kSlabsEach_, int kCols_, int kStages_>
struct Shape {
  static constexpr int kWarpgroups = kWarpgroups_, kSlabsEach = kSlabsEach_;
  static constexpr int kCols = kCols_, kStages = kStages_;
  static constexpr int kWarps = 4 * kWarpgroups, kSlabs = kWarpgroups * kSlabsEach;
  static constexpr int kRows = kSlabs * kSlabRows;
  static constexpr int kClusterBlocks = 2;

  using Sums = float[kCols / 2];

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

// An instruction, with the size and orientation of its elements.
template <class Op_, int kElementBytes, bool kAKFirst_ = false, bool kBKFirst_ = false>
struct Instruction {
  using Op = Op_;
  static constexpr bool kAKFirst = kAKFirst_, kBKFirst = kBKFirst_;
  static constexpr int kStageDepth = kBoxWidthBytes / kElementBytes;
};

template <class Shape, class Instruction, Scaling kScaling>
class Stages {
 public:
  using Position = Cursor<Shape::kStages>;
  using Scales = StageScales<Shape, kScaling>;
  static constexpr int kDepth = Instruction::kStageDepth;

  static CUtensorMap map_a(const Product& product) { return map(product, product.a, kSlabRows); }
  static CUtensorMap map_b(const Product& product) {
    return map(product, product.b, Instruction::kBKFirst ? kDepth : Shape::kCols);
  }

  struct Buffers {
    uint8_t a[Shape::kSlabs][kBoxBytes];
    uint8_t b[Shape::kCols / kSlabRows][kBoxBytes];
  };

  __device__ void init() { ring_.init(1, Shape::kWarps * Shape::kClusterBlocks); }

  // For one warp. The blocks of a cluster take turns to fetch the slabs of `a` for all.
  __device__ void load(Buffers* buffers, const Params& params, const Tile& tile, Position& at) {
    const int slabs = ceil_div(tile.rows, kSlabRows);
    const typename Scales::Source scales(params, tile);
    for (int depth = 0; depth < tile.depth; depth += kDepth, at.advance()) {
      Buffers& stage = buffers[at.slot];
      Barrier& filled = ring_.filled[at.slot];
      int3 a_at = locate<Instruction::kAKFirst>(params.product, tile, depth, tile.row, 0);
      int3 b_at = locate<Instruction::kBKFirst>(params.product, tile, depth, tile.col, tile.group);
      ring_.wait_freed(at);
      if (!elect_one()) continue;
      filled.arrive_expecting(slabs * kBoxBytes + sizeof(stage.b) + scales.bytes());
      scales.load(scales_[at.slot], depth / kDepth, params, filled);
#pragma unroll
      for (int box = 0; box < (Instruction::kBKFirst ? Shape::kCols / kSlabRows : 1); ++box) {
        load_box(stage.b[box], params.b, shift<Instruction::kBKFirst>(b_at, box), filled);
      }
#pragma unroll 1
      for (int slab = blockIdx.x % Shape::kClusterBlocks; slab < slabs;
           slab += Shape::kClusterBlocks) {
        multicast_box<Shape::kClusterBlocks>(stage.a[slab], params.a,
                                             shift<Instruction::kAKFirst>(a_at, slab), filled);
      }
    }
  }

  __device__ static int steps_of(const Tile& tile) { return uniform(ceil_div(tile.depth, kDepth)); }

  __device__ const Scales& scales(int slot) const { return scales_[slot]; }
  __device__ void wait(Position at) { ring_.wait_filled(at); }
  __device__ bool ready(Position at) { return ring_.filled[at.slot].test(at.lap); }
  __device__ void release(int slot) { ring_.release_to_pair(slot); }

  // Starts the products of one slab over one stage.
  __device__ static void start(typename Shape::Sums& sums, bool accumulate, const Buffers* buffers,
                               int slot, int slab) {
    const int boxes = slot * int(sizeof(Buffers) / kBoxBytes);
#pragma unroll
    for (int step = 0; step < kStepsPerBox; ++step) {
      mma<typename Instruction::Op>(
          sums, accumulate || step > 0,
          describe<Instruction::kAKFirst>(buffers, boxes + slab, step),
          describe<Instruction::kBKFirst>(buffers, boxes + Shape::kSlabs, step));
    }
  }

 private:
  // Rows of a plain matrix that lie past a group's end must read as zeros, since 0 * NaN is NaN.
  // So its map has a middle axis of one stage's depth that overlaps the outer axis: a box that
  // starts n short of that axis's beginning gets n zero rows from the copy engine.
  static CUtensorMap map(const Product& product, const Operand& operand, int box_lines) {
    if (product.ragged == Ragged::kRows || operand.layout != Layout::kKFirst) {
      return map_operand(operand, kBoxWidthBytes, box_lines);
    }
    return map_boxes(operand.data, operand.dtype, {operand.rows, kDepth, operand.depth},
                     {operand.rows, operand.rows}, kBoxWidthBytes, kDepth);
  }

  template <bool kKFirst>
  __device__ static int3 locate(const Product& product, const Tile& tile, int depth, int line,
                                int member) {
    if (product.ragged == Ragged::kRows) {
      return kKFirst ? int3{line, depth, member} : int3{depth, line, member};
    }
    if (kKFirst) return {line, min(tile.depth - depth - kDepth, 0), tile.depth_start + depth};
    return {depth % kTile, line, first_tile(tile.group, tile.depth_start) + depth / kTile};
  }

  template <bool kKFirst>
  __device__ static int3 shift(int3 at, int slabs) {
    (kKFirst ? at.x : at.y) += slabs * kSlabRows;
    return at;
  }

  Scales scales_[Shape::kStages];
  Ring<Shape::kStages> ring_;
};

}  // namespace sgmm::sm90

// The ring of operand stages, for kernels that multiply both operands from shared memory.
#pragma once

#include "gemm/sm90/operand_map.h"
#include "gemm/sm90/stage_scales.cuh"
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

  __device__ void init() { ring_.init(Scales::kPresent ? 2 : 1, Shape::kWarps, Shape::kWarps); }

  // For one warp. The blocks of a cluster take turns to fetch the slabs of `a` for all.
  __device__ void load(Buffers* buffers, const Params& params, const Tile tile, Position& at) {
    const int slabs = ceil_div(tile.rows, kSlabRows), rank = blockIdx.x % Shape::kClusterBlocks;
    const int bytes = slabs * kBoxBytes + sizeof(Buffers::b);
    const Path<Instruction::kAKFirst> a(params.product, tile, tile.row + rank * kSlabRows, 0);
    const Path<Instruction::kBKFirst> b(params.product, tile, tile.col, tile.group);
#pragma unroll 1
    for (int depth = 0; depth < tile.depth; depth += kDepth, at.advance()) {
      Buffers& stage = buffers[at.slot];
      Barrier& filled = ring_.filled[at.slot];
      ring_.wait_freed(at);
      if (!elect_one()) continue;
      filled.arrive_expecting(bytes);
#pragma unroll
      for (int box = 0; box < (Instruction::kBKFirst ? Shape::kCols / kSlabRows : 1); ++box) {
        load_box(stage.b[box], params.b, b.at(depth, box), filled);
      }
#pragma unroll
      for (int slab = 0; slab < Shape::kSlabs; slab += Shape::kClusterBlocks) {
        if (rank + slab >= slabs) break;
        multicast_box<Shape::kClusterBlocks>(stage.a[rank + slab], params.a, a.at(depth, slab),
                                             filled);
      }
    }
  }

  // For another warp, since one could barely start a stage's copies as fast as it is multiplied.
  __device__ void load_scales(const Params& params, const Tile& tile, Position& at) {
    typename Scales::Source source(params, tile);
#pragma unroll 1
    for (int steps = steps_of(tile); steps > 0; --steps, at.advance(), source.advance(params)) {
      ring_.wait_freed(at);
      if (elect_one()) source.load(scales_[at.slot], ring_.filled[at.slot]);
    }
  }

  __device__ static int steps_of(const Tile& tile) { return uniform(ceil_div(tile.depth, kDepth)); }

  __device__ const Scales& scales(int slot) const { return scales_[slot]; }
  __device__ void wait(Position at) { ring_.wait_filled(at); }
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

  // The coordinates of one operand's boxes along a tile's depth.
  template <bool kKFirst>
  class Path {
   public:
    __device__ Path(const Product& product, const Tile& tile, int line, int member)
        : ragged_(product.ragged == Ragged::kContraction),
          line_(line),
          outer_(!ragged_  ? member
                 : kKFirst ? tile.depth_start
                           : first_tile(tile.group, tile.depth_start)),
          last_whole_(tile.depth - kDepth) {}

    __device__ int3 at(int depth, int slab) const {
      const int line = line_ + slab * kSlabRows;
      if (kKFirst) {
        return ragged_ ? int3{line, min(last_whole_ - depth, 0), outer_ + depth}
                       : int3{line, depth, outer_};
      }
      const unsigned in_tiles = ragged_ ? depth & -kTile : 0;
      return {int(depth - in_tiles), line, int(outer_ + in_tiles / kTile)};
    }

   private:
    bool ragged_;
    int line_, outer_, last_whole_;
  };

  Scales scales_[Shape::kStages];
  Ring<Shape::kStages> ring_;
};

}  // namespace sgmm::sm90

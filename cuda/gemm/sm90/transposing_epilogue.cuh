// The epilogue of a wgrad that was launched with `a` and `b` exchanged. It stores each tile
// transposed, in bfloat16, and applies no scales and no bias.
//
// A row of the result needs all four warps of a slab, so a warpgroup stages its slab together. TMA
// leaves out what lies past a group's rows or columns.
#pragma once

#include "gemm/sm90/stages.cuh"
#include "pipeline/named_barriers.cuh"

namespace sgmm::sm90 {

template <class Shape>
class TransposingEpilogue {
  static_assert(Shape::kSlabsEach == 1);

 public:
  static constexpr int kWarpgroups = 0;

  struct Buffers {
    uint8_t staged[Shape::kSlabs][Shape::kCols][kBoxWidthBytes];
  };

  // A slab that has been staged, at the result's coordinates.
  struct PendingStore {
    bool exists;
    int col, row, group;
  };

  static StageParams complete(StageParams params) {
    const Gemm& gemm = params.gemm;
    const auto map = [&](void* out) {
      const int64_t pitch = gemm.out_pitch, rows = gemm.b.rows;
      return make_tensor_map(out, DType::kBF16, {pitch, rows, gemm.bounds.groups},
                             {pitch, pitch * rows}, kBoxWidthBytes, Shape::kCols);
    };
    params.out = map(gemm.out);
    if (gemm.halves == Halves::kOut) params.second_half = map(gemm.second_half);
    return params;
  }

  __device__ static void init() {}
  __device__ static void prepare(const Params&, const Tile&, PipelineState<1>&) {}

  __device__ static PendingStore finish(typename Shape::Accumulator (&acc)[1], Buffers& buffers,
                                        const Gemm& gemm, const Tile& tile, int warp,
                                        PipelineState<1>&) {
    const int slab = Shape::slab_of(warp, 0), lane = fresh_lane_index();
    if (warp_uniform(slab * kSlabRows >= tile.rows || tile.col >= gemm.b.rows)) return {};
    wait_for_stores();
    sync_warpgroup(slab);
    const int row = lane / 16 * 8 + lane % 8, chunk = (warp % 4 * 2 + lane / 8 % 2) ^ lane % 8;
#pragma unroll
    for (int i = 0; i < Shape::kCols / 2; i += 8) {
      const auto pair = [&](int j) {
        return downcast_pair<DType::kBF16>(acc[0][i + j], acc[0][i + j + 1]);
      };
      stmatrix_transposed(&buffers.staged[slab][2 * i + row][16 * chunk],
                          {pair(0), pair(2), pair(4), pair(6)});
    }
    return {true, warp_uniform(tile.row) + slab * kSlabRows, warp_uniform(tile.col),
            warp_uniform(tile.group)};
  }

  __device__ static void issue_store(PendingStore pending, const Buffers& buffers,
                                     const Params& params, int warp) {
    if (!pending.exists) return;
    const int slab = Shape::slab_of(warp, 0), pitch = params.gemm.out_pitch;
    fence_async_proxy();
    sync_warpgroup(slab);
    if (warp % 4 == 0 && elect_one()) {
      const bool is_second = pending.col >= pitch;
      tma_store(is_second ? params.second_half : params.out,
                {is_second ? pending.col - pitch : pending.col, pending.row, pending.group},
                buffers.staged[slab]);
      ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();
  }

  // Waits until TMA has read what this warp handed to it.
  __device__ static void wait_for_stores() {
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
    __syncwarp();
  }
};

}  // namespace sgmm::sm90

// The epilogue that stores a tile: group scales, bias, rounding and a TMA store.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

template <class Shape>
class StoreEpilogue {
 public:
  using Accumulator = typename Shape::Accumulator;
  static constexpr int kWarpgroups = 0;  // how many the epilogue adds to the consumers
  static constexpr int kWarpRows = 16, kBoxCols = kBoxWidthBytes / 2;

  // Each warp writes its own 16 rows to a staging buffer in shared memory, so no warp waits for
  // another. TMA stores them from there during the next tile. In float32 the buffer holds only the
  // first half of the columns, and the others are stored straight from registers.
  using Staged = uint8_t[Shape::kCols / kBoxCols][kWarpRows][kBoxWidthBytes];
  struct Buffers {
    Staged staged[Shape::kWarps][Shape::kSlabsEach];
  };

  // Adds the tensor maps of the result.
  static StageParams complete(StageParams params) {
    const Gemm& gemm = params.gemm;
    if (!gemm.out) return params;
    const auto map = [&](void* out) {
      const int64_t pitch = gemm.out_pitch;
      return make_tensor_map(out, gemm.out_dtype, {pitch, gemm.out_rows(), 1}, {pitch, pitch},
                             kBoxWidthBytes, kWarpRows);
    };
    params.out = map(gemm.out);
    if (gemm.halves == Halves::kOut) params.second_half = map(gemm.second_half);
    return params;
  }

  __device__ void init() { pipeline_.init(32, Shape::kWarps); }

  // Loads a tile's group scales and bias into shared memory. One producer warp calls it.
  __device__ void prepare(const Params& params, const Tile& tile, PipelineState<1>& state) {
    const Gemm& gemm = params.gemm;
    if (!has_scales_or_bias(gemm)) return;
    const int cols = min(gemm.b.rows - tile.col, Shape::kCols);
    pipeline_.wait_empty(state);
    copy_group_vector(a_group_scales_, gemm.a.group_scale, tile.group, {tile.row, tile.rows});
    copy_group_vector(b_group_scales_, gemm.b.group_scale, tile.group, {tile.col, cols});
    copy_group_vector(bias_, gemm.bias, tile.group, {tile.col, cols});
    pipeline_.full[0].arrive_after_cp_async();
    state.advance();
  }

  // The slabs that a warp has staged, but that `issue_store` has not yet handed to TMA.
  struct PendingStore {
    int slabs, row, col;
  };

  // Scales, rounds and stages the accumulators. Each consumer warp calls it, after it has issued
  // the previous tile's store.
  __device__ PendingStore finish(Accumulator (&acc)[Shape::kSlabsEach], Buffers& buffers,
                                 const Gemm& gemm, const Tile& tile, int warp,
                                 PipelineState<1>& state) {
    apply_scales_and_bias(acc, gemm, warp, state);
    const int live_rows = warp_uniform(tile.col < gemm.b.rows ? tile.rows : 0);
    PendingStore pending{0, warp_uniform(tile.out_row) + Shape::first_row(warp, 0),
                         warp_uniform(tile.col)};
    if (gemm.accumulate) {
      with_plain_format(gemm.out_dtype, [&](auto type) {
#pragma unroll
        for (int own_slab = 0; own_slab < Shape::kSlabsEach; ++own_slab) {
          const Span rows{pending.row + Shape::first_row(0, own_slab),
                          live_rows - Shape::first_row(warp, own_slab)};
          add_existing<type.value>(acc[own_slab], gemm, rows, pending.col);
        }
      });
    }
    // TMA stores all 16 rows of a box, even past the group's end, so fewer rows are not staged.
#pragma unroll
    for (int own_slab = 0; own_slab < Shape::kSlabsEach; ++own_slab) {
      pending.slabs += Shape::first_row(warp, own_slab) + kWarpRows <= live_rows;
    }
    wait_for_stores();
    with_plain_format(gemm.out_dtype, [&](auto type) {
#pragma unroll
      for (int own_slab = 0; own_slab < Shape::kSlabsEach; ++own_slab) {
        const Span rows{pending.row + Shape::first_row(0, own_slab),
                        live_rows - Shape::first_row(warp, own_slab)};
        if (own_slab < pending.slabs) {
          write_to_smem<type.value>(acc[own_slab], buffers.staged[warp][own_slab]);
          if constexpr (type.value == DType::kF32) {
            store_masked<type.value, Shape::kCols / 2>(acc[own_slab], gemm, rows, pending.col);
          }
        } else if (rows.size > 0) {
          store_masked<type.value>(acc[own_slab], gemm, rows, pending.col);
        }
      }
    });
    __syncwarp();
    return pending;
  }

  // Hands the staged rows to TMA. The fence takes hundreds of cycles, so this is best called while
  // the tensor cores are busy.
  __device__ static void issue_store(PendingStore pending, const Buffers& buffers,
                                     const Params& params, int warp) {
    if (pending.slabs == 0) return;
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) {
      const int col = col_in_half(params.gemm, pending.col);
      const CUtensorMap& out = col < pending.col ? params.second_half : params.out;
      const int box_cols = params.gemm.out_dtype == DType::kF32 ? kBoxCols / 2 : kBoxCols;
#pragma unroll
      for (int own_slab = 0; own_slab < Shape::kSlabsEach; ++own_slab) {
        if (own_slab > 0 && own_slab == pending.slabs) break;
#pragma unroll
        for (int box = 0; box < Shape::kCols / kBoxCols; ++box) {
          tma_store(out, {col + box * box_cols, pending.row + Shape::first_row(0, own_slab), 0},
                    buffers.staged[warp][own_slab][box]);
        }
      }
      ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();
  }

  // Waits until TMA has read this warp's staging buffers.
  __device__ static void wait_for_stores() {
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
    __syncwarp();
  }

 protected:
  // If the result is split in two arrays, this gives a column's index within its own array.
  __device__ static int col_in_half(const Gemm& gemm, int col) {
    return gemm.halves == Halves::kOut && col >= gemm.out_pitch ? col - gemm.out_pitch : col;
  }

  __device__ void apply_scales_and_bias(Accumulator (&acc)[Shape::kSlabsEach], const Gemm& gemm,
                                        int warp, PipelineState<1>& state) {
    if (has_scales_or_bias(gemm)) {
      pipeline_.wait_full(state);
#pragma unroll
      for (int own_slab = 0; own_slab < Shape::kSlabsEach; ++own_slab) {
        apply_to_slab(acc[own_slab], gemm, Shape::first_row(warp, own_slab));
      }
      pipeline_.release(0);
    }
    state.advance();
  }

  __device__ static bool has_scales_or_bias(const Gemm& gemm) {
    return gemm.a.group_scale.values || gemm.b.group_scale.values || gemm.bias.values;
  }

  __device__ static void copy_group_vector(float* shared, const GroupVector& source, int group,
                                           Span rows) {
    if (!source.values) return;
#pragma unroll 1
    for (int row = lane_index(); row < rows.size; row += 32) {
      cp_async(shared + row, source.at(group, rows.start + row));
    }
  }

  __device__ void apply_to_slab(Accumulator& acc, const Gemm& gemm, int first_row) const {
    const int row = first_row + lane_index() / 4, col = lane_index() % 4 * 2;
    if (gemm.a.group_scale.values) {
      const float group_scales[] = {a_group_scales_[row], a_group_scales_[row + 8]};
#pragma unroll
      for (int i = 0; i < Shape::kCols / 2; ++i) acc[i] *= group_scales[i / 2 % 2];
    }
    if (gemm.b.group_scale.values) {
#pragma unroll
      for (int i = 0; i < Shape::kCols / 2; ++i) acc[i] *= b_group_scales_[col + i / 4 * 8 + i % 2];
    }
    if (gemm.bias.values) {
#pragma unroll
      for (int i = 0; i < Shape::kCols / 2; ++i) acc[i] += bias_[col + i / 4 * 8 + i % 2];
    }
  }

  // This lane's address for the stmatrix or ldmatrix of accumulator entries `first` to `first + 7`.
  __device__ static uint8_t* staged_address(Staged& staged, int first, unsigned lane) {
    const int row = lane % 16, chunk = (first / 4 % 8 + lane / 16) ^ row % 8;
    return &staged[first / 32][row][16 * chunk];
  }

  template <DType kOut>
  __device__ static void write_to_smem(const Accumulator& acc, Staged& staged) {
    const unsigned lane = fresh_lane_index();
    if constexpr (kOut == DType::kF32) {
#pragma unroll
      for (int i = 0; i < Shape::kCols / 4; i += 2) {
        const int row = lane / 4 + i / 2 % 2 * 8, chunk = (i / 4 % 4 * 2 + lane / 2 % 2) ^ lane / 4;
        reinterpret_cast<float2*>(staged[i / 16][row])[2 * chunk + lane % 2] = {acc[i], acc[i + 1]};
      }
    } else {
#pragma unroll
      for (int i = 0; i < Shape::kCols / 2; i += 8) {
        const auto pair = [&](int j) { return downcast_pair<kOut>(acc[i + j], acc[i + j + 1]); };
        stmatrix(staged_address(staged, i, lane), {pair(0), pair(2), pair(4), pair(6)});
      }
    }
  }

  // Calls `use(pairs, index, entry)` for each pair of this lane's results that lies inside the
  // result. `acc[entry]` and `acc[entry + 1]` belong at pair number `index` from the address
  // `pairs`. It visits the tile's columns from `kFirstCol` up to `most_cols`.
  template <DType kOut, int kFirstCol = 0, class Use>
  __device__ static void for_each_pair(const Gemm& gemm, Span rows, int tile_col, int most_cols,
                                       Use use) {
    const int col = col_in_half(gemm, tile_col), cols = min(gemm.out_pitch - col, most_cols);
    const unsigned lane = fresh_lane_index();
    auto* out = static_cast<uint8_t*>(col < tile_col ? gemm.second_half : gemm.out);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + 8 * half;
      if (row >= rows.size) break;
      const int64_t first = int64_t{rows.start + row} * gemm.out_pitch + col + lane % 4 * 2;
#pragma unroll
      for (int n = kFirstCol / 8; n < Shape::kCols / 8; ++n) {
        if (8 * n >= cols) break;
        use(out + first * (bits_of(kOut) / 8), 4 * n, 4 * n + 2 * half);
      }
    }
  }

  template <DType kOut>
  __device__ static void add_existing(Accumulator& acc, const Gemm& gemm, Span rows, int col) {
    for_each_pair<kOut>(gemm, rows, col, INT_MAX, [&](void* pairs, int index, int entry) {
      const Vec2<kOut> existing = static_cast<const Vec2<kOut>*>(pairs)[index];
      acc[entry] += existing[0];
      acc[entry + 1] += existing[1];
    });
  }

  template <DType kOut, int kFirstCol = 0>
  __device__ static void store_masked(const Accumulator& acc, const Gemm& gemm, Span rows, int col,
                                      int most_cols = INT_MAX) {
    for_each_pair<kOut, kFirstCol>(gemm, rows, col, most_cols,
                                   [&](void* pairs, int index, int entry) {
                                     float values[] = {acc[entry], acc[entry + 1]};
                                     store_result<Vec2<kOut>>(pairs, index, values, false);
                                   });
  }

  alignas(8) float a_group_scales_[Shape::kRows],
      b_group_scales_[Shape::kCols], bias_[Shape::kCols];
  Pipeline<1> pipeline_;
};

}  // namespace sgmm::sm90

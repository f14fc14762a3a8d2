// The pipeline of operand stages, for kernels whose wgmmas read both operands from shared memory.
//
// A low-rank addend takes further stages after those of K, one for each 64 of its rank. They hold
// `u` and `v` in place of `a` and `b`, and 16-bit wgmmas add their product to the accumulator.
#pragma once

#include "gemm/sm90/operand_map.h"
#include "gemm/sm90/stage_scales.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace sgmm::sm90 {

struct Passes;

struct StageParams : Params {
  CUtensorMap u, v;      // of the low-rank addend
  const Passes* passes;  // for MXFP4 weights
};

// How a CTA's tile is cut into slabs of 64 rows. Slab s belongs to warpgroup s % kWarpgroups, so
// that the warpgroups share a group's partial last tile evenly. With two warpgroups of two slabs
// each:
//   rows        0-63   64-127   128-191   192-255
//   warpgroup   0      1        0         1
//   own_slab    0      0        1         1
// Slabs past the group's end are neither loaded nor multiplied. The others are live.
template <int kWarpgroups_, int kSlabsEach_, int kCols_, int kStages_>
struct Shape {
  static constexpr int kWarpgroups = kWarpgroups_, kSlabsEach = kSlabsEach_;
  static constexpr int kCols = kCols_, kStages = kStages_;
  static constexpr int kWarps = 4 * kWarpgroups, kSlabs = kWarpgroups * kSlabsEach;
  static constexpr int kRows = kSlabs * kSlabRows;
  static constexpr int kClusterSize = 2;

  using Accumulator = float[kCols / 2];

  __device__ static int slab_of(int warp, int own_slab) {
    return own_slab * kWarpgroups + warp / 4;
  }
  __device__ static int first_row(int warp, int own_slab) {
    return slab_of(warp, own_slab) * kSlabRows + warp % 4 * 16;
  }
  __device__ static int live_slabs(int warp, int rows) {
    return (ceil_div(rows, kSlabRows) + kWarpgroups - 1 - warp / 4) / kWarpgroups;
  }
};

// Three warpgroups of one slab each keep the tensor cores busiest. But if each column has its own
// scale, shared memory is too slow to deliver those for every slab. Two warpgroups have registers
// for two slabs each, which share one read of the scales.
using ThreeSlabs = Shape<3, 1, 128, 4>;
using FourSlabs = Shape<2, 2, 128, 3>;

// A wgmma, with the size and layout of its elements.
template <class Op_, int kElementBytes, bool kAMnMajor_ = false, bool kBMnMajor_ = false>
struct Instruction {
  using Op = Op_;
  static constexpr bool kAMnMajor = kAMnMajor_, kBMnMajor = kBMnMajor_;
  static constexpr int kStageK = kBoxWidthBytes / kElementBytes;
};

constexpr gmma::Major major_of(bool mn_major) {
  return mn_major ? gmma::Major::MN : gmma::Major::K;
}

template <bool kAMnMajor, bool kBMnMajor>
using Bf16Instruction =
    Instruction<gmma::MMA_64x128x16_F32BF16BF16_SS<major_of(kAMnMajor), major_of(kBMnMajor)>, 2,
                kAMnMajor, kBMnMajor>;
using E4m3Instruction = Instruction<Fp8Wgmma<DType::kE4M3, DType::kE4M3, 128>::Op, 1>;

template <class Shape_, class Instruction, Scaling kScaling_>
class Stages {
 public:
  using Shape = Shape_;
  using Order = ClusterOrder<Shape::kRows, Shape::kCols, Shape::kClusterSize>;
  static constexpr Scaling kScaling = kScaling_;
  using State = PipelineState<Shape::kStages>;
  using Scales = StageScales<Shape, kScaling>;
  static constexpr int kStageK = Instruction::kStageK;

  static constexpr bool kAddsLowRank =
      !Instruction::kAMnMajor && (kScaling == Scaling::kWholeTile || kStageK == kBoxWidthBytes / 2);
  static constexpr int kConverterRegisters = 0;

  static CUtensorMap map_a(const Gemm& gemm) { return map(gemm, gemm.a, kSlabRows); }

  // The tensor map of `b`. If `b` is split in two arrays, `half` chooses one.
  static CUtensorMap map_b(const Gemm& gemm, int half) {
    return map(gemm, half_of_b(gemm, half), Instruction::kBMnMajor ? kStageK : Shape::kCols);
  }

  static void map_low_rank(StageParams& params) {
    const Gemm& gemm = params.gemm;
    const auto [u, v, rank] = gemm.low_rank;
    params.u = map_operand({u, DType::kBF16, Layout::kKMajor, 1, gemm.a.rows, rank}, kBoxWidthBytes,
                           kSlabRows);
    params.v = map_operand({v, DType::kBF16, Layout::kKMajor, gemm.b.batch, gemm.b.rows, rank},
                           kBoxWidthBytes, Shape::kCols);
  }

  struct Buffers {
    uint8_t a[Shape::kSlabs][kBoxBytes];
    uint8_t b[Shape::kCols / kSlabRows][kBoxBytes];
  };

  __device__ void init(int relays = 0) {
    pipeline_.init(1 + Scales::kPresent + relays, Shape::kWarps, Shape::kWarps);
  }

  // Loads a tile's stages, from one producer warp.
  __device__ void load(Buffers* buffers, const StageParams& params, const Tile tile, State& state) {
    const int bytes = ceil_div(tile.rows, kSlabRows) * kBoxBytes + sizeof(Buffers::b);
#pragma unroll 1
    for (int pass = 0; pass < passes_of(tile); ++pass) {
      const PlanePairs& pairs = params.gemm.plane_pairs;
      const int a_plane = kTakesPlanes ? pairs.a[pass] : 0,
                b_plane = kTakesPlanes ? pairs.b[pass] : 0;
#pragma unroll 1
      for (int k = 0; k < tile.k; k += kStageK, state.advance()) {
        Barrier& full = pipeline_.full[state.stage];
        pipeline_.wait_empty(state);
        if (!elect_one()) continue;
        full.arrive_expect_tx(bytes);
        load_b(buffers[state.stage], params, tile, k, full, b_plane);
        load_a(buffers[state.stage], params, tile, k, full, a_plane);
      }
    }
    load_low_rank(buffers, params, tile, state, [] {});
  }

  // Loads a tile's scales, from a second producer warp. One warp could barely issue all of a
  // stage's copies in the time that the stage takes to multiply.
  __device__ void load_scales(Buffers*, const Params& params, const Tile& tile, State& state) {
    if constexpr (Scales::kPresent) {
      const typename Scales::Source source(params, tile);
#pragma unroll 1
      for (int step = 0, steps = steps_of(tile); step < steps; ++step, state.advance()) {
        pipeline_.wait_empty(state);
        if (elect_one())
          source.load(scales_[state.stage], pipeline_.full[state.stage], params, step);
      }
      skip_low_rank(params.gemm, state);
    }
  }

  __device__ static int steps_of(const Tile& tile) {
    return warp_uniform(ceil_div(tile.k, kStageK) * passes_of(tile));
  }

  __device__ const Scales& scales(int stage) const { return scales_[stage]; }
  __device__ void wait(State state) { pipeline_.wait_full(state); }
  __device__ bool has_arrived(State state) {
    return ptx::mbarrier_test_wait_parity(&pipeline_.full[state.stage].state, state.phase);
  }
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

  // Adds the low-rank addend to this warpgroup's slabs, after the mainloop.
  __device__ void add_low_rank(typename Shape::Accumulator (&acc)[Shape::kSlabsEach],
                               const Buffers* buffers, const Gemm& gemm, int warp, State& state) {
#pragma unroll 1
    for (int left = gemm.low_rank.rank; left > 0; left -= kRankPerStage, state.advance()) {
      wait(state);
#pragma unroll 1
      for (int step = 0; step < kStepsPerBox && 16 * step < left; ++step) {
#pragma unroll
        for (int own_slab = 0; own_slab < Shape::kSlabsEach; ++own_slab) {
          add_low_rank_step(acc[own_slab], buffers, state.stage, Shape::slab_of(warp, own_slab),
                            step);
        }
      }
      release(state.stage);
    }
  }

 protected:
  static constexpr int kRankPerStage = kBoxWidthBytes / 2;

  __device__ static int low_rank_steps(const Gemm& gemm) {
    return kAddsLowRank ? ceil_div(gemm.low_rank.rank, kRankPerStage) : 0;
  }

  // An accumulator that is promoted to lies in any registers, which a wgmma cannot use. So the
  // product then takes the place of a partial sum.
  __device__ static void add_low_rank_step(typename Shape::Accumulator& acc, const Buffers* buffers,
                                           int stage, int slab, int step) {
    const int boxes = stage * int(sizeof(Buffers) / kBoxBytes);
    typename Shape::Accumulator partial;
    auto& target = Scales::kPresent ? partial : acc;
    fence_operands(acc);
    cute::warpgroup_arrive();
    mma<Bf16Instruction<false, false>::Op>(
        target, !Scales::kPresent, smem_descriptor<false>(buffers, boxes + slab, step),
        smem_descriptor<false>(buffers, boxes + Shape::kSlabs, step));
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_operands(target);
    if constexpr (Scales::kPresent) {
#pragma unroll
      for (int i = 0; i < Shape::kCols / 2; ++i) acc[i] += partial[i];
    }
  }

  // Loads the stages of the low-rank addend. One thread calls `after_copies` for each.
  __device__ void load_low_rank(Buffers* buffers, const StageParams& params, const Tile& tile,
                                State& state, auto after_copies, bool shares_rows = true) {
    const int slabs = ceil_div(tile.rows, kSlabRows);
#pragma unroll 1
    for (int step = 0; step < low_rank_steps(params.gemm); ++step, state.advance()) {
      Buffers& smem = buffers[state.stage];
      Barrier& full = pipeline_.full[state.stage];
      pipeline_.wait_empty(state);
      if (!elect_one()) continue;
      full.arrive_expect_tx(slabs * kBoxBytes + sizeof(Buffers::b));
      tma_load(smem.b, params.v, {step * kRankPerStage, tile.col, tile.group}, full);
      if (shares_rows) {
#pragma unroll 1
        for (int slab = blockIdx.x % Shape::kClusterSize; slab < slabs;
             slab += Shape::kClusterSize) {
          tma_load_multicast<Shape::kClusterSize>(
              smem.a[slab], params.u, {step * kRankPerStage, tile.row + slab * kSlabRows, 0}, full);
        }
      } else {
        load_own_rows(smem, params.u, tile, step * kRankPerStage, full);
      }
      after_copies();
    }
  }

  // Those stages have no scales, but their barriers still count the warp that loads scales.
  __device__ void skip_low_rank(const Gemm& gemm, State& state) {
#pragma unroll 1
    for (int steps = low_rank_steps(gemm); steps > 0; --steps, state.advance()) {
      pipeline_.wait_empty(state);
      if (elect_one()) pipeline_.full[state.stage].arrive();
    }
  }

  // Hands `steps` stages on to the consumers, each once other warps have written it and arrived on
  // its barrier in `written`. The fence makes their writes visible to the tensor cores.
  __device__ void publish(Barrier* written, int steps, State& state) {
#pragma unroll 1
    for (; steps > 0; --steps, state.advance()) {
      written[state.stage].wait(state.phase);
      fence_async_proxy();
      if (elect_one()) pipeline_.full[state.stage].arrive();
    }
  }

  static Operand half_of_b(const Gemm& gemm, int half) {
    Operand b = gemm.b;
    if (gemm.halves == Halves::kBAlongN) b.rows /= 2;
    if (gemm.halves == Halves::kBAlongK) b.k /= 2;
    if (half == 1) b.data = gemm.second_half;
    return b;
  }

  // Only 16-bit operands can have several planes.
  static constexpr bool kTakesPlanes = kStageK == kBoxWidthBytes / 2;

  __device__ static int passes_of(const Tile& tile) { return kTakesPlanes ? tile.passes : 1; }

  // Both CTAs of a cluster need the same slabs of `a`, so each loads every other slab and
  // multicasts it. One thread calls it.
  __device__ static void load_a(Buffers& smem, const Params& params, const Tile& tile, int k,
                                Barrier& full, int plane) {
    const int slabs = ceil_div(tile.rows, kSlabRows), rank = blockIdx.x % Shape::kClusterSize;
    const BoxCoordinates<Instruction::kAMnMajor> a(params.gemm, params.gemm.a, tile,
                                                   tile.row + rank * kSlabRows, 0, plane);
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; slab += Shape::kClusterSize) {
      if (rank + slab >= slabs) break;
      tma_load_multicast<Shape::kClusterSize>(smem.a[rank + slab], params.a, a.at(k, slab), full);
    }
  }

  // Loads all slabs of a K-major operand, for a CTA whose peer has other rows. One thread calls it.
  __device__ static void load_own_rows(Buffers& smem, const CUtensorMap& map, const Tile& tile,
                                       int k, Barrier& full) {
#pragma unroll 1
    for (int slab = 0; slab * kSlabRows < tile.rows; ++slab) {
      tma_load(smem.a[slab], map, {k, tile.row + slab * kSlabRows, 0}, full);
    }
  }

  // Loads this CTA's columns of `b`, from whichever half holds them. One thread calls it.
  __device__ static void load_b(Buffers& smem, const Params& params, const Tile& tile, int k,
                                Barrier& full, int plane = 0) {
    const Gemm& gemm = params.gemm;
    const int skipped_cols =
        gemm.halves == Halves::kBAlongN && tile.col >= gemm.b.rows / 2 ? gemm.b.rows / 2 : 0;
    const int skipped_k = gemm.halves == Halves::kBAlongK && k >= gemm.b.k / 2 ? gemm.b.k / 2 : 0;
    const CUtensorMap& map = skipped_cols + skipped_k ? params.second_half : params.b;
    const BoxCoordinates<Instruction::kBMnMajor> b(gemm, gemm.b, tile, tile.col - skipped_cols,
                                                   tile.group, plane);
#pragma unroll
    for (int box = 0; box < (Instruction::kBMnMajor ? Shape::kCols / kSlabRows : 1); ++box) {
      tma_load(smem.b[box], map, b.at(k - skipped_k, box), full);
    }
  }

  // An operand's tensor map.
  //
  // In wgrad, K runs over the rows of an MN-major operand, and a group's last step would read into
  // the next group. Those rows must be zeros in both operands, since 0 * NaN is NaN. TMA fills in
  // zeros only outside the map, so the map gets an extra axis: coordinates (col, i, j) name row i +
  // j, for 0 <= i < kStageK. A full step is the box at i = 0, with j as its first row. With 10 rows
  // left of a stage of 64, the box starts at i = -54, and holds 54 rows of zeros and then those 10.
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
  class BoxCoordinates {
   public:
    __device__ BoxCoordinates(const Gemm& gemm, const Operand& operand, const Tile& tile, int row,
                              int matrix, int plane)
        : k_grouped_(gemm.grouping == Grouping::kK),
          row_(row),
          outermost_(!k_grouped_ ? matrix
                     : kMnMajor  ? tile.k_start
                                 : first_tile(tile.group, tile.k_start)),
          last_full_step_(tile.k - kStageK) {
      outermost_ += plane * (k_grouped_ && kMnMajor ? operand.k : operand.batch);
    }

    __device__ int3 at(int k, int slab) const {
      const int row = row_ + slab * kSlabRows;
      if (kMnMajor) {
        return k_grouped_ ? int3{row, min(last_full_step_ - k, 0), outermost_ + k}
                          : int3{row, k, outermost_};
      }
      const unsigned in_tiles = k_grouped_ ? k & -kTile : 0;
      return {int(k - in_tiles), row, int(outermost_ + in_tiles / kTile)};
    }

   private:
    bool k_grouped_;
    int row_, outermost_, last_full_step_;
  };

  Scales scales_[Shape::kStages];
  Pipeline<Shape::kStages> pipeline_;
};

}  // namespace sgmm::sm90

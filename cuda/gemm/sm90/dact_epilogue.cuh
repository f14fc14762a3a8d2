// The epilogue of the down projection's dgrad. The GEMM's result is the `dh` of a `HiddenGradient`,
// which this epilogue computes, so `dh` never reaches global memory.
//
// That takes about as long as multiplying the tile, so it has a warpgroup of its own. The consumers
// leave `dh` in shared memory, and go on to their next tile. The epilogue loads the preactivation
// one iteration ahead; fetching it into L2 any earlier measures slower.
#pragma once

#include "gemm/sm90/dact_results.cuh"
#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90::dact {

template <class Shape, class Results>
class DactEpilogue {
  static_assert(Shape::kCols == kTile && Shape::kSlabsEach == 1);
  static constexpr int kRowsInFlight = Results::kRowsInFlight;

 public:
  static constexpr int kWarpgroups = 1;
  using Buffers = typename Results::Buffers;
  struct PendingStore {};

  struct Arguments : StageParams {
    HiddenGradient job;
  };

  static Arguments complete(const StageParams& params) { return {params, *params.gemm.dact}; }

  __device__ void init() { handover_.init(32 * Shape::kWarps, kThreads / 32); }

  __device__ static void prepare(const Params&, const Tile&, PipelineState<1>&) {}
  __device__ static void issue_store(PendingStore, const Buffers&, const Params&, int) {}
  __device__ static void wait_for_stores() {}

  // Hands `dh` to the epilogue's warpgroup, rounded to bfloat16 as a separate pass would read it.
  // Each consumer warp calls it.
  __device__ PendingStore finish(typename Shape::Accumulator (&acc)[1], Buffers& buffers,
                                 const Gemm& gemm, const Tile& tile, int warp,
                                 PipelineState<1>& state) {
    if (warp_uniform(tile.col) >= gemm.b.rows) return {};
    const unsigned lane = fresh_lane_index(), row = Shape::first_row(warp, 0) + lane % 16;
    handover_.wait_empty(state);
#pragma unroll
    for (int i = 0; i < Shape::kCols / 2; i += 8) {
      const auto pair = [&](int j) {
        return downcast_pair<kType>(acc[0][i + j], acc[0][i + j + 1]);
      };
      stmatrix(dh_at(buffers, row, 2 * i + lane / 16 * 8), {pair(0), pair(2), pair(4), pair(6)});
    }
    handover_.full[0].arrive();
    state.advance();
    return {};
  }

  // The loop of the epilogue's warpgroup.
  __device__ void run(const Arguments& arguments, Buffers& buffers, auto& queue) {
    const HiddenGradient& job = arguments.job;
    PipelineState<1> state;
    Results results;
    queue.for_each([&](const Tile& tile) {
      const Window window{warp_uniform(tile.row), warp_uniform(tile.rows), warp_uniform(tile.col),
                          kTile};
      if (window.col >= job.cols) return;
      LoadedRows next = load(job, window, 0);
      results.begin(buffers, job, handover_);
      handover_.wait_full(state);
      int first = 0;
      with_function(job.activation, [&](auto function) {
#pragma unroll 1
        for (; first < window.rows; first += kRowsInFlight * kRowsAtOnce) {
          const LoadedRows loaded = next;
          next = load(job, window, first + kRowsInFlight * kRowsAtOnce);
#pragma unroll
          for (int i = 0; i < kRowsInFlight; ++i) {
            process(function, loaded.rows[i], buffers, job, window,
                    first + i * kRowsAtOnce + own_row());
          }
        }
      });
      results.end(buffers, handover_, window, warp_uniform(tile.group), first);
      state.advance();
    });
    // `begin` writes the previous tile's columnwise results, so this call writes the last tile's.
    results.begin(buffers, job, handover_);
  }

 private:
  // A thread's part of one row of the preactivation.
  struct Inputs {
    Vec8<kType> x[2], up[2];
    float router_weight;
  };

  struct LoadedRows {
    Inputs rows[kRowsInFlight];
  };

  // The address of eight columns of `dh`. They are swizzled, since stmatrix writes the same columns
  // of eight neighbouring rows at once.
  __device__ static uint4* dh_at(Buffers& buffers, unsigned row, unsigned col) {
    return buffers.dh_at(row, col ^ row % 8 * 8);
  }

  // Rows past the window are zeros, which every activation takes to zero.
  __device__ static LoadedRows load(const HiddenGradient& job, const Window& window,
                                    int first_row) {
    LoadedRows loaded{};
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int row = first_row + i * kRowsAtOnce + own_row();
      if (row >= window.rows) continue;
      const uint64_t first = element_of(window, row, Results::own_col(0), job.x_pitch);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int col = Results::own_col(j) - Results::own_col(0);
        loaded.rows[i].x[j] = Vec8<kType>::load(static_cast<const uint16_t*>(job.x) + first, col);
        loaded.rows[i].up[j] = Vec8<kType>::load(static_cast<const uint16_t*>(job.up) + first, col);
      }
      loaded.rows[i].router_weight = __ldg(job.router_weights + window.row + row);
    }
    return loaded;
  }

  // Computes and writes this thread's 16 columns of one row. The whole warp must call it.
  template <class Function>
  __device__ static void process(Function function, const Inputs& inputs, Buffers& buffers,
                                 const HiddenGradient& job, const Window& window, int row) {
    const bool exists = row < window.rows;
    Values rounded;
    float dots[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const Vec8<kType> dh{exists ? *dh_at(buffers, row, Results::own_col(j)) : uint4{}};
      float values[kValues][8];
      dots[j] = differentiate(function, true, inputs.x[j], inputs.up[j], dh, inputs.router_weight,
                              job.weigh_hidden ? inputs.router_weight : 1.f, values);
#pragma unroll
      for (int value = 0; value < kValues; ++value)
        rounded[value][j] = Vec8<kType>::round(values[value]);
    }
    const float dot = Results::sum({dots[0], dots[1]});
    Results::write(rounded, buffers, job, window, row);
    if (exists && lane_in_row() == 0) {
      job.router_weight_grads[element_of(window, row, 0, job.cols) / kTile] = dot;
    }
  }

  Pipeline<1> handover_;
};

// In FP8, two consumer warpgroups take one slab each, with 128 columns and four stages. A tile thus
// has 128 rows, exactly those that share a scale in the columnwise results.
using TwoSlabs = Shape<2, 1, 128, 4>;
static_assert(TwoSlabs::kRows == kTile);
using QuantizingEpilogue = DactEpilogue<TwoSlabs, QuantizedResults>;

}  // namespace sgmm::sm90::dact

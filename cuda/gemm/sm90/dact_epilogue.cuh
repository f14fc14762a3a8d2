// The epilogue of the down projection's dgrad, which does a `HiddenGradient` and never stores `dh`.
//
// That takes about as long as the tile's multiplication, so it has a warpgroup of its own. The
// consumers leave `dh` in shared memory, and go on to their next tile. Loads of the preactivation
// run one batch ahead; fetching it into L2 any earlier measures slower.
#pragma once

#include "gemm/sm90/dact_results.cuh"
#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90::dact {

template <class Shape, class Results>
class DactEpilogue {
  static_assert(Shape::kCols == kTile && Shape::kSlabsEach == 1);
  static constexpr int kBatch = Results::kBatch;

 public:
  static constexpr int kWarpgroups = 1;
  using Buffers = typename Results::Buffers;
  struct Unsent {};

  struct Arguments : Params {
    HiddenGradient job;
  };

  static Arguments complete(const Params& params) { return {params, *params.gemm.dact}; }

  __device__ void init() { handover_.init(32 * Shape::kWarps, kThreads / 32); }

  __device__ static void prepare(const Params&, const Tile&, PipelineState<1>&) {}
  __device__ static void send(Unsent, const Buffers&, const Params&, int) {}
  __device__ static void drain() {}

  // Hands `dh` over, rounded as a separate pass would see it. For each consumer warp.
  __device__ Unsent finish(typename Shape::Accumulator (&acc)[1], Buffers& buffers,
                           const Gemm& gemm, const Tile& tile, int warp, PipelineState<1>& at) {
    if (uniform(tile.col) >= gemm.b.rows) return {};
    const unsigned lane = fresh_lane_index(), row = Shape::first_row(warp, 0) + lane % 16;
    handover_.wait_empty(at);
#pragma unroll
    for (int i = 0; i < Shape::kCols / 2; i += 8) {
      const auto pair = [&](int j) {
        return downcast_pair<kType>(acc[0][i + j], acc[0][i + j + 1]);
      };
      stmatrix(dh_at(buffers, row, 2 * i + lane / 16 * 8), {pair(0), pair(2), pair(4), pair(6)});
    }
    handover_.full[0].arrive();
    at.advance();
    return {};
  }

  // The work of its own warpgroup.
  __device__ void run(const Arguments& arguments, Buffers& buffers, auto& queue) {
    const HiddenGradient& job = arguments.job;
    PipelineState<1> at;
    Results results;
    queue.for_each([&](const Tile& tile) {
      const Window window{uniform(tile.row), uniform(tile.rows), uniform(tile.col), kTile};
      if (window.col >= job.cols) return;
      Batch next = load(job, window, 0);
      results.begin(buffers, job, handover_);
      handover_.wait_full(at);
      int first = 0;
      with_function(job.activation, [&](auto function) {
#pragma unroll 1
        for (; first < window.rows; first += kBatch * kRowsAtOnce) {
          const Batch batch = next;
          next = load(job, window, first + kBatch * kRowsAtOnce);
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            process(function, batch.rows[i], buffers, job, window,
                    first + i * kRowsAtOnce + own_row());
          }
        }
      });
      results.end(buffers, handover_, window, uniform(tile.group), first);
      at.advance();
    });
    results.begin(buffers, job, handover_);
  }

 private:
  // A thread's part of one row of the preactivation.
  struct Inputs {
    Eight<kType> x[2], up[2];
    float gate;
  };

  struct Batch {
    Inputs rows[kBatch];
  };

  // Swizzled, since stmatrix writes the same columns of eight neighbouring rows.
  __device__ static uint4* dh_at(Buffers& buffers, unsigned row, unsigned col) {
    return buffers.dh_at(row, col ^ row % 8 * 8);
  }

  // Rows past the window are zeros, which every activation takes to zero.
  __device__ static Batch load(const HiddenGradient& job, const Window& window, int first_row) {
    Batch batch{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first_row + i * kRowsAtOnce + own_row();
      if (row >= window.rows) continue;
      const uint64_t first = element_of(window, row, Results::own_col(0), job.x_pitch);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int col = Results::own_col(j) - Results::own_col(0);
        batch.rows[i].x[j] = Eight<kType>::load(static_cast<const uint16_t*>(job.x) + first, col);
        batch.rows[i].up[j] = Eight<kType>::load(static_cast<const uint16_t*>(job.up) + first, col);
      }
      batch.rows[i].gate = __ldg(job.gates + window.row + row);
    }
    return batch;
  }

  // For a whole warp.
  template <class Function>
  __device__ static void process(Function function, const Inputs& inputs, Buffers& buffers,
                                 const HiddenGradient& job, const Window& window, int row) {
    const bool exists = row < window.rows;
    Values rounded;
    float dots[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const Eight<kType> dh{exists ? *dh_at(buffers, row, Results::own_col(j)) : uint4{}};
      float values[kValues][8];
      dots[j] = differentiate(function, true, inputs.x[j], inputs.up[j], dh, inputs.gate,
                              job.gate_hidden ? inputs.gate : 1.f, values);
#pragma unroll
      for (int value = 0; value < kValues; ++value)
        rounded[value][j] = Eight<kType>::round(values[value]);
    }
    const float dot = Results::sum({dots[0], dots[1]});
    Results::write(rounded, buffers, job, window, row);
    if (exists && own_piece() == 0) {
      job.gate_sums[element_of(window, row, 0, job.cols) / kTile] = dot;
    }
  }

  Pipeline<1> handover_;
};

}  // namespace sgmm::sm90::dact

// FP8 times FP8 on mma.sync, which has them from Ada on. As on Hopper, each partial sum over 128 of
// K is scaled and promoted into float32.
#include "gemm/block_scales.cuh"
#include "gemm/sm80/boxes.cuh"
#include "gemm/sm80/frame.cuh"

namespace sgmm {
namespace {

using namespace sm80;

template <DType kA, DType kB>
class Fp8Mainloop {
  static constexpr int kStages = 3, kStageK = 128;

 public:
  using Sums = PlainSums<kTileRows>;

  __device__ void run(Sums& sums, const Gemm& gemm, const Tile& tile, int) {
#if __CUDA_ARCH__ >= 890
    KMajorPieces<kTileRows, 8, kStageK> a(gemm.a, tile.a, 0), b(gemm.b, tile.b, 0);
    const RowScale scale =
        threadIdx.x < kTileRows ? RowScale(gemm.a, tile.a) : RowScale(gemm.b, tile.b);
    const int steps = uniform(ceil_div(tile.a.ks.size, kStageK));
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step) {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      if (const int ahead = step + kStages - 1; ahead < steps) {
        Stage& stage = stages_[unsigned(ahead) % kStages];
        a.fetch(stage.a, 0);
        b.fetch(stage.b, 0);
        scale.fetch(stage.scales[threadIdx.x], ahead);
      }
      cp_async_commit();
      if (step >= 0 && uniform(Sums::first_row() < tile.a.rows.size)) {
        multiply(sums, stages_[unsigned(step) % kStages]);
      }
    }
#else
    unsupported();
#endif
  }

 private:
  struct Stage {
    Box<kTileRows, kStageK> a, b;
    float scales[2 * kTileRows];  // of each row of `a`, and then of `b`
  };

  // The scales of one thread's row.
  class RowScale {
   public:
    __device__ RowScale(const Operand& operand, const Panel& panel) {
      const BlockScales& scales = operand.scales;
      const int row = panel.rows.start + min(int(threadIdx.x % kTileRows), panel.rows.size - 1);
      const int64_t line =
          int64_t{panel.matrix} * scales.rows + (row >> log2_of(scales.block_rows));
      first_ = scales.present() ? static_cast<const float*>(scales.values) + line * scales.cols
                                : nullptr;
      stride_ = operand.layout == Layout::kTiled ? scales.rows : 1;
    }

    __device__ void fetch(float& target, int step) const {
      if (first_) return cp_async(&target, first_ + int64_t{step} * stride_);
      target = 1.f;
    }

   private:
    const float* first_;
    int stride_;
  };

  __device__ static void multiply(Sums& sums, Stage& stage) {
    constexpr int kAcross = Sums::kCols / 8, kSteps = kStageK / 32;
    const int col = Sums::first_col();
    uint4 b[kSteps][kAcross / 2];
#pragma unroll
    for (int i = 0; i < kSteps * kAcross / 2; ++i) {
      const int step = i % kSteps, across = i / kSteps;
      b[step][across] = load_fragment<true, false>(stage.b, col, across, 2 * step);
    }
    const float* of_rows = stage.scales + Sums::first_row() + lane_index() / 4;
    const float* of_cols = stage.scales + kTileRows + col + lane_index() % 4 * 2;
#pragma unroll
    for (int down = 0; down < Sums::kRows / 16; ++down) {
      float partial[kAcross][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint4 a = load_fragment<false, false>(stage.a, Sums::first_row(), down, 2 * step);
#pragma unroll
        for (int across = 0; across < kAcross; ++across) {
          const uint4& two = b[step][across / 2];
          mma<kA, kB>(partial[across], a, across % 2 ? two.z : two.x, across % 2 ? two.w : two.y);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kAcross; ++i) {
        const int across = i / 4, entry = i % 4;
        const float scale = of_rows[16 * down + entry / 2 * 8] * of_cols[8 * across + entry % 2];
        sums.values[down][across][entry] =
            fmaf(partial[across][entry], scale, sums.values[down][across][entry]);
      }
    }
  }

  Stage stages_[kStages];
};

}  // namespace

void launch_mma_fp8(const Gemm& gemm, cudaStream_t stream) {
  with_fp8_format(gemm.a.dtype, [&](auto a) {
    with_fp8_format(gemm.b.dtype, [&](auto b) {
      launch_mma<Fp8Mainloop<decltype(a)::value, b.value>, Target::kFp8MmaSync>(gemm, stream);
    });
  });
}

}  // namespace sgmm

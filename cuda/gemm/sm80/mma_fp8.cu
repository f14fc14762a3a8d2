// The mma.sync GEMM for two FP8 operands, which needs Ada or later. As on Hopper, each partial sum
// over 128 of K is promoted: multiplied by its block scales, and added to a float32 accumulator.
#include "gemm/block_scales.cuh"
#include "gemm/sm80/kernel.cuh"
#include "gemm/sm80/loaders.cuh"

namespace sgmm {
namespace {

using namespace sm80;

template <DType kA, DType kB>
class Fp8Mainloop {
  static constexpr int kStages = 3, kStageK = 128;

 public:
  using Accumulator = PlainAccumulator<kTileRows>;

  __device__ void run(Accumulator& acc, const Gemm& gemm, const Tile& tile, int) {
#if __CUDA_ARCH__ >= 890
    KMajorLoader<kTileRows, 8, kStageK> a(gemm.a, tile.a, 0), b(gemm.b, tile.b, 0);
    const RowScale scale =
        threadIdx.x < kTileRows ? RowScale(gemm.a, tile.a) : RowScale(gemm.b, tile.b);
    const int steps = warp_uniform(ceil_div(tile.a.ks.size, kStageK));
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
      if (step >= 0 && warp_uniform(Accumulator::first_row() < tile.a.rows.size)) {
        multiply(acc, stages_[unsigned(step) % kStages]);
      }
    }
#else
    unsupported();
#endif
  }

 private:
  struct Stage {
    SmemTile<kTileRows, kStageK> a, b;
    float scales[2 * kTileRows];  // of each row of `a`, and then of `b`
  };

  // Copies the scales of one row: a row of `a` in the first 128 threads, and of `b` in the others.
  class RowScale {
   public:
    __device__ RowScale(const Operand& operand, const Panel& panel) {
      const BlockScales& scales = operand.scales;
      const int row = panel.rows.start + min(int(threadIdx.x % kTileRows), panel.rows.size - 1);
      const int64_t scale_row =
          int64_t{panel.matrix} * scales.rows + (row >> log2_of(scales.block_rows));
      first_ = scales.present() ? static_cast<const float*>(scales.values) + scale_row * scales.cols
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

  __device__ static void multiply(Accumulator& acc, Stage& stage) {
    constexpr int kNTiles = Accumulator::kCols / 8, kSteps = kStageK / 32;
    const int col = Accumulator::first_col();
    uint4 b[kSteps][kNTiles / 2];
#pragma unroll
    for (int i = 0; i < kSteps * kNTiles / 2; ++i) {
      const int step = i % kSteps, n = i / kSteps;
      b[step][n] = load_fragment<true, false>(stage.b, col, n, 2 * step);
    }
    const float* row_scales = stage.scales + Accumulator::first_row() + lane_index() / 4;
    const float* col_scales = stage.scales + kTileRows + col + lane_index() % 4 * 2;
#pragma unroll
    for (int m = 0; m < Accumulator::kRows / 16; ++m) {
      float partial[kNTiles][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint4 a = load_fragment<false, false>(stage.a, Accumulator::first_row(), m, 2 * step);
#pragma unroll
        for (int n = 0; n < kNTiles; ++n) {
          const uint4& b_pair = b[step][n / 2];
          mma<kA, kB>(partial[n], a, n % 2 ? b_pair.z : b_pair.x, n % 2 ? b_pair.w : b_pair.y);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kNTiles; ++i) {
        const int n = i / 4, entry = i % 4;
        const float scale = row_scales[16 * m + entry / 2 * 8] * col_scales[8 * n + entry % 2];
        acc.values[m][n][entry] = fmaf(partial[n][entry], scale, acc.values[m][n][entry]);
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

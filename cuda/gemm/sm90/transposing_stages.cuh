// FP8 stages for dgrad through weights as they are stored, which is MN-major. An FP8 wgmma takes
// only K-major operands, so further warps transpose each stage's weights where TMA put them. That
// is a warpgroup of its own, or with dact, whose epilogue takes the registers, two producer warps.
//
// A stage of 128 x 128 bytes is 4 x 4 blocks, in four parts. A part has the mirror image of each of
// its blocks, and a warp reads all of a part before it writes any:
//   0  0  2  2
//   0  0  3  3
//   2  3  1  1
//   2  3  1  1
#pragma once

#include "gemm/sm90/stages.cuh"
#include "pipeline/ldmatrix.cuh"

namespace sgmm::sm90 {

// Transposes 32 rows of 16 bytes at a time, within a swizzled box.
//
// A transposing ldmatrix moves pairs of bytes. From each of its matrices, lane 4g + t gets columns
// 2g and 2g + 1 of rows 2t and 2t + 1. The rows are chosen so that two matrices give it rows 4t to
// 4t + 3, and so that the eight of a matrix lie in different banks:
//   first matrix    0  1  4  5  10 11 14 15
//   second matrix   2  3  6  7   8  9 12 13
// A byte permutation then makes a word of each column. To avoid bank conflicts there too, the first
// matrix of the stmatrix has columns 0, 2, 4, 6, 9, 11, 13 and 15, and the second has the others.
class ByteTransposer {
 public:
  __device__ explicit ByteTransposer(int lane) {
    const int i = lane % 8, second = lane / 8 % 2, half = lane / 16;
    const int row = 16 * half + i / 2 * 4 + i % 2 + 2 * (second ^ i / 4);
    const int col = 2 * i + (second ^ i / 4);
    source_ = row * kBoxWidthBytes + row % 8 * 16;
    target_ = col * kBoxWidthBytes + (half ^ col % 8) * 16;
    selector_ = (lane % 4 < 2 ? 0x6420 : 0x2064) + half * 0x1111;
  }

  // `row` is a multiple of 32, and `col` of 16.
  __device__ uint4 read(const uint8_t* box, int row, int col) const {
    return ldmatrix<true>(box + (source_ ^ col) + row * kBoxWidthBytes);
  }

  // Writes the transpose of what `read` gave for the same `row` and `col`.
  __device__ void write(uint8_t* box, int row, int col, uint4 words) const {
    const uint32_t first = selector_, second = selector_ ^ 0x1111;
    stmatrix(box + (target_ ^ row) + col * kBoxWidthBytes,
             {ptx::prmt(words.x, words.y, first), ptx::prmt(words.x, words.y, second),
              ptx::prmt(words.z, words.w, first), ptx::prmt(words.z, words.w, second)});
  }

 private:
  uint32_t source_, target_, selector_;
};

template <class Shape, class Instruction>
class TransposingStages : public Stages<Shape, Instruction, Scaling::kWholeTile> {
  using Base = Stages<Shape, Instruction, Scaling::kWholeTile>;
  static constexpr int kStageK = Base::kStageK, kBlock = 32;
  static_assert(kStageK == Shape::kCols);
  static constexpr int kParts = 4, kTransposers = Shape::kSlabsEach == 2 ? 4 : 2;

 public:
  using typename Base::Buffers, typename Base::State;

  static constexpr int kConverterRegisters = kTransposers == 4 ? 56 : 0;

  __device__ void init() {
    Base::init(kTransposers * 32);
    for (Barrier& arrived : arrived_) arrived.init(1);
  }

  __device__ void load(Buffers* buffers, const StageParams& params, const Tile tile, State& state) {
    const Gemm& gemm = params.gemm;
    const typename Base::Scales::Source scales(params, tile);
#pragma unroll 1
    for (int k = 0; k < tile.k; k += kStageK, state.advance()) {
      Barrier &full = this->pipeline_.full[state.stage], &arrived = arrived_[state.stage];
      this->pipeline_.wait_empty(state);
      if (!elect_one()) continue;
      const int skipped = gemm.halves == Halves::kBAlongK && k >= gemm.b.k / 2 ? gemm.b.k / 2 : 0;
      arrived.arrive_expect_tx(sizeof(Buffers::b));
      tma_load(buffers[state.stage].b, skipped ? params.second_half : params.b,
               {tile.col, k - skipped, tile.group}, arrived);
      full.arrive_expect_tx(ceil_div(tile.rows, kSlabRows) * kBoxBytes);
      Base::load_a(buffers[state.stage], params, tile, k, full, 0);
      if constexpr (kTransposers == 2)
        scales.load(this->scales_[state.stage], full, params, k / kStageK);
    }
    Base::load_low_rank(buffers, params, tile, state, [&] {
      arrived_[state.stage].arrive();
      if (kTransposers == 2) this->pipeline_.full[state.stage].arrive();  // in place of the scales
    });
  }

  // If this warp transposes, `load` takes over the scales.
  __device__ void load_scales(Buffers* buffers, const Params& params, const Tile& tile,
                              State& state) {
    if constexpr (kTransposers == 2)
      transpose(buffers, params.gemm, tile, state, 0);
    else
      Base::load_scales(buffers, params, tile, state);
  }

  __device__ void relay(Buffers* buffers, const Gemm& gemm, const Tile& tile, State& state)
    requires(kTransposers == 2)
  {
    transpose(buffers, gemm, tile, state, 1);
  }

  __device__ void convert(Buffers* buffers, const Gemm& gemm, const Tile& tile, State& state) {
    transpose(buffers, gemm, tile, state, warp_uniform(threadIdx.x / 32 % kTransposers));
  }

 private:
  __device__ void transpose(Buffers* buffers, const Gemm& gemm, const Tile& tile, State& state,
                            int warp) {
    const int steps = Base::steps_of(tile);
#pragma unroll 1
    for (int step = 0; step < steps + Base::low_rank_steps(gemm); ++step, state.advance()) {
      const ByteTransposer transposer(fresh_lane_index());
      arrived_[state.stage].wait(state.phase);
      if (step < steps) {
        uint8_t* box = buffers[state.stage].b[0];
#pragma unroll
        for (int first = 0; first < kParts; first += kTransposers) {
          const int part = first + warp, i = 2 * part, j = part - 2;
          if (part < 2)
            transpose_part(transposer, box, {{i, i}, {i, i + 1}, {i + 1, i}, {i + 1, i + 1}});
          else
            transpose_part(transposer, box, {{j, 2}, {j, 3}, {2, j}, {3, j}});
        }
        fence_async_proxy();
      }
      this->pipeline_.full[state.stage].arrive();
    }
  }

  __device__ static void transpose_part(const ByteTransposer& transposer, uint8_t* box,
                                        const int2 (&blocks)[4]) {
    uint4 words[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      words[i] =
          transposer.read(box, kBlock * blocks[i / 2].x, kBlock * blocks[i / 2].y + i % 2 * 16);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      transposer.write(box, kBlock * blocks[i / 2].x, kBlock * blocks[i / 2].y + i % 2 * 16,
                       words[i]);
    }
  }

  Barrier arrived_[Shape::kStages];  // of the weights, before they are transposed
};

}  // namespace sgmm::sm90

// MXFP4 weights for the swapped GEMM. Each lane expands them to E4M3 in registers, exactly.
//
// An E2M1 value times 2^-5 to 2^6 is a normal E4M3 value. So a row's blocks can share one float32
// unit, if their scales lie in a window of 12 binades: the rest of each scale goes into the
// elements. A row's window is chosen from its first scales, and its accumulator counts in that
// unit.
//
// Each chunk of scales is checked first. If one lies outside its row's window, the warpgroup takes
// that chunk through a slower loop, which gives each step windows of its own, and repeats the step
// until each of its blocks has been in one.
#pragma once

#include "gemm/sm90/e2m1_to_e4m3.cuh"
#include "gemm/sm90/swapped/mainloop.cuh"
#include "pipeline/named_barriers.cuh"

namespace sgmm::sm90 {

// A window is named by its lowest scale byte. With `kUnitWindow`, the unit is 1.
constexpr int kWindowSpan = 11, kUnitWindow = 127 - 5, kNanScale = 255;
// A row's window ends this far above its first scales. Its unit stays between 2^-32 and 1, so that
// the accumulator neither overflows nor underflows long before the result would.
constexpr int kHeadroom = 3, kLowestWindow = kUnitWindow - 32;

// Words 0 and 1 have the E4M3 codes of the eight E2M1 magnitudes times 2^(offset - 5), one in each
// byte. Words 2 and 3 have half the codes of their negatives. Zero stays zero, whatever `offset`
// is.
__device__ inline uint32_t table_word(int index, uint32_t offset) {
  constexpr uint32_t kLowest[] = {0x14100800, 0x24201c18, 0x4a484440, 0x52504e4c};
  constexpr uint32_t kBinade[] = {0x08080800, 0x08080808, 0x04040400, 0x04040404};
  return kLowest[index] + offset * kBinade[index];
}

__device__ inline uint2 e4m3_table(uint32_t offset) {
  return {table_word(0, offset), table_word(1, offset)};
}

// The largest value among the four lanes that share a row.
__device__ inline int largest_in_quad(int value) {
  value = max(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return max(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

// Multiplies one tile. Lane 4g + c expands block c of each step.
template <class Shape, int kCount>
class Mxfp4Mainloop {
  using Accumulator = float[kCount];
  static constexpr int kTokens = 2 * kCount;

  struct Expanded {
    uint32_t rows[2][8];
  };

 public:
  __device__ Mxfp4Mainloop(const Consumer<Shape>& at, const SwappedParams& params, const Tile& tile)
      : at_(at),
        params_(params),
        offsets_{at.scales_offset(params, tile, at.row(0)) + int(at.lane % 4),
                 at.scales_offset(params, tile, at.row(1)) + int(at.lane % 4)},
        cols_(warp_uniform(params.cols_in(tile, at.panel()) - at.first_row())) {}

  __device__ void run(Accumulator& acc) {
    at_.for_each_chunk(params_, [&](int first_step, int steps) {
      if (any_in_warpgroup(!fits_windows(first_step), at_.warp / 4)) {
        // The widest tile goes in two parts, since this loop has no registers for all of it.
        constexpr int kFront = std::min(kTokens, 128);
        at_.template for_each_step<1>(steps, [&](Step step) {
          multiply_in_passes<0, kFront>(acc, step);
          if constexpr (kFront < kTokens) multiply_in_passes<kFront, kTokens>(acc, step);
        });
      } else if constexpr (Shape::kPanels == 1) {
        multiply_expanding_ahead(acc, steps);
      } else {
        multiply_by_sign(acc, steps);
      }
    });
    apply_unit(acc, 0);
    apply_unit(acc, 1);
    at_.sort_rows(acc);
  }

 private:
  __device__ uint4 block(int stage, Step step, int half) const {
    return at_.read_weights(stage, half, 4 * step.in_stage + at_.lane % 4);
  }

  __device__ int scale(Step step, int half) const {
    return at_.weight_scales(offsets_[half])[4 * step.in_chunk];
  }

  // Multiplies a row of the accumulator by its unit, which is then 1.
  __device__ void apply_unit(Accumulator& acc, int half) {
    const float unit = __int_as_float((windows_[half] - kUnitWindow + 127) << 23);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) acc[i / 2 * 4 + 2 * half + i % 2] *= unit;
    windows_[half] = kUnitWindow;
  }

  // Whether a chunk's scales lie in their windows, which the first chunk chooses. Lane 4g + c
  // checks scales 8c to 8c + 7 of its rows, four at a time.
  __device__ bool fits_windows(int first_step) {
    constexpr uint32_t kEachByte = 0x01010101u;
    const int lane = fresh_lane_index(), own = lane % 4;
    const int left = params_.weights[0].b.scales.cols - 4 * first_step;
    const int count = min(left, 4 * kMostFp8ChunkSteps) - 8 * own;
    bool fits = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row_start = offsets_[half] - own;
      const auto* words =
          reinterpret_cast<const uint32_t*>(at_.weight_scales(row_start & ~3)) + 2 * own;
      uint32_t scales[2], present[2], outside = 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        present[i] = __funnelshift_lc(~0u, 0, 8 * max(count - 4 * i, 0));
        scales[i] = __funnelshift_r(words[i], words[i + 1], 8 * row_start) & present[i];
      }
      int& window = windows_[half];
      if (first_step == 0) {
        const uint32_t four = __vmaxu4(scales[0], scales[1]), two = __vmaxu4(four, four >> 16);
        window = largest_in_quad(max(two & 255, two >> 8 & 255)) + kHeadroom - kWindowSpan;
        window = min(max(window, kLowestWindow), kUnitWindow);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // A scale below its window wraps around, and one above it exceeds 15 after the addition.
        const uint32_t offsets = scales[i] - window * kEachByte;
        outside |= (offsets | offsets + (15 - kWindowSpan) * kEachByte) & present[i];
      }
      fits &= at_.row_of(lane) + 8 * half >= cols_ || !(outside & 0xf0 * kEachByte);
    }
    return fits;
  }

  __device__ Expanded expand(Step step, int stage) const {
    Expanded weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      expand_block(weights.rows[half], block(stage, step, half),
                   e4m3_table(scale(step, half) - windows_[half]));
    }
    return weights;
  }

  // Four warpgroups hide each other's waits, so what counts is the instructions of a step.
  __device__ void multiply_by_sign(Accumulator& acc, int steps) const {
    // The tables are linear in the scale. The compiler would subtract the window in every step.
    uint32_t at_zero[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) at_zero[half][i] = table_word(i, -windows_[half]);
      fence_operands(at_zero[half]);
    }
    at_.for_each_step(steps, [&](Step step) {
      uint32_t rows[2][8];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t tables[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          tables[i] = at_zero[half][i] + scale(step, half) * (table_word(i, 1) - table_word(i, 0));
        }
        expand_by_sign(rows[half], block(at_.state.step.stage, step, half), tables);
      }
      at_.template multiply_and_promote<0, kTokens>(acc, rows, step, {1.f, 1.f}, [] {});
    });
  }

  // Two warpgroups cannot hide each other's work, so each expands a step during the previous one.
  __device__ void multiply_expanding_ahead(Accumulator& acc, int steps) const {
    auto& pipeline = at_.stages.step_pipeline;
    auto& state = at_.state.step;
    pipeline.wait_full(state);
    Expanded weights = expand({}, state.stage);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, state.advance()) {
      Expanded next;
      at_.template multiply_and_promote<0, kTokens>(acc, weights.rows, {step}, {1.f, 1.f}, [&] {
        if (step + 1 < steps) {
          pipeline.wait_full(state.next());
          next = expand({step + 1}, state.next().stage);
        } else {
          next = {};  // or its registers would be held through the whole loop
        }
      });
      pipeline.release(state.stage);
      weights = next;
    }
  }

  // A pass takes the largest of a row's pending blocks, and the others in the window below it. A
  // block of zeros needs no pass, unless its scale is NaN.
  template <int kFirst, int kEnd>
  __device__ void multiply_in_passes(Accumulator& acc, Step step) {
    bool pending[] = {true, true};
#pragma unroll 1
    do {
      uint32_t rows[2][8];
      float factors[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 codes = block(at_.state.step.stage, step, half);
        const int own = scale(step, half);
        const bool is_zero = !((codes.x | codes.y | codes.z | codes.w) & 0x77777777u);
        const bool counts = pending[half] && (!is_zero || own == kNanScale);
        const int largest = largest_in_quad(counts ? own : 0), window = largest - kWindowSpan;
        // A large factor times a small unit could overflow where their product does not.
        if (window > kUnitWindow) apply_unit(acc, half);
        pending[half] = counts && own < window;
        expand_block(rows[half], codes,
                     counts && own >= window ? e4m3_table(own - window) : uint2{});
        factors[half] = largest == kNanScale ? NAN : power_of_two(window - windows_[half]);
      }
      at_.template multiply_and_promote<kFirst, kEnd>(acc, rows, step, {factors[0], factors[1]},
                                                      [] {});
    } while (any_in_warpgroup(pending[0] || pending[1], at_.warp / 4));
  }

  const Consumer<Shape>& at_;
  const SwappedParams& params_;
  const int offsets_[2];  // of this lane's first scales in a chunk
  const int cols_;        // how many of the warp's rows exist
  int windows_[2] = {};
};

struct Mxfp4Weights {
  static constexpr DType kTokens = DType::kE4M3, kElement = DType::kE2M1, kScale = DType::kE8M0;
  static constexpr int kBlockRows = 1;

  template <class Shape, int kCount>
  __device__ static void multiply(float (&acc)[kCount], const Consumer<Shape>& at,
                                  const SwappedParams& params, const Tile& tile) {
    Mxfp4Mainloop<Shape, kCount>(at, params, tile).run(acc);
  }
};

}  // namespace sgmm::sm90

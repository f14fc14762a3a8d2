// A streaming CTA's epilogue: group scales, bias, the activation and the store.
#pragma once

#include "common/activations.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/stream/weights.cuh"

namespace sgmm::stream {

class Epilogue {
 public:
  // The constructor starts to load the group scales and biases, so that the mainloop hides their
  // latency.
  __device__ Epilogue(const StreamedGemm& gemm, const WeightTile& tile) : gemm_(gemm), tile_(tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const WeightColumns& weights = gemm.weights[half];
      const int row = weights.first_row + min(col(half), gemm.cols - 1);
      const Bias& bias = weights.bias;
      group_scales_[half] = value_or(weights.b.group_scale, tile.group, row, 1.f);
      biases_[half] = 0.f;
      if (!bias.values) continue;
      with_plain_format(bias.dtype, [&](auto type) {
        biases_[half] = read_number<type.value>(bias.values, bias.index(tile.group, row));
      });
    }
  }

  template <int kNTiles>
  __device__ void finish(float (&acc)[kNTiles][4], const TokenTiles& token_tiles,
                         int tokens) const {
#pragma unroll 1
    for (int token = lane_index() % 4 * 2; token < tokens; token += 8) {
      finish_token({acc[0][0], acc[0][2]}, token_tiles.out_row(token));
      if (token + 1 < tokens) finish_token({acc[0][1], acc[0][3]}, token_tiles.out_row(token + 1));
      // The next eight tokens move down to `acc[0]`. Registers cannot be indexed at run time, and
      // unrolling the loop would make it most of the kernel's code.
#pragma unroll
      for (int i = 4; i < 4 * kNTiles; ++i) acc[i / 4 - 1][i % 4] = acc[i / 4][i % 4];
    }
  }

 private:
  __device__ int col(int half) const { return tile_.first_col(gemm_, half) + threadIdx.x / 4; }

  // Finishes one token's two results, one from each half of the tile. An activation's inputs are
  // first rounded to the result's type, as they would be if they were stored.
  __device__ void finish_token(float2 products, int row) const {
    const float scale = value_or(gemm_.a.group_scale, tile_.group, row, 1.f);
    float2 pair{fmaf(products.x * scale, group_scales_[0], biases_[0]),
                fmaf(products.y * scale, group_scales_[1], biases_[1])};
    const Activation& activation = gemm_.activation;
    if (activation.family != Activation::Family::kNone) {
      with_plain_format(gemm_.out_dtype, [&](auto type) {
        if constexpr (type.value != DType::kF32) {
          pair = upcast_pair<type.value>(downcast_pair<type.value>(pair.x, pair.y));
        }
      });
      with_function(activation, [&](auto function) {
        pair = {function(pair.x).value * (activation.gated ? clip_up(function, pair.y).value : 1.f),
                function(pair.y).value};
      });
    }
    with_plain_format(gemm_.out_dtype, [&](auto type) {
      store<type.value>(row, col(0), pair.x);
      if (!activation.gated) store<type.value>(row, col(1), pair.y);
    });
  }

  template <DType kOut>
  __device__ void store(int row, int col, float value) const {
    if (col >= gemm_.out_pitch) return;
    float values[] = {value};
    store_result<Vec1<kOut>>(gemm_.out, int64_t{row} * gemm_.out_pitch + col, values,
                             gemm_.accumulate);
  }

  const StreamedGemm& gemm_;
  WeightTile tile_;
  float group_scales_[2], biases_[2];
};

}  // namespace sgmm::stream

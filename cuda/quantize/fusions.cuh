// Reads the value to quantize, into a tile or into registers: the input, its activation, or its
// gradient.
#pragma once

#include "common/activations.cuh"
#include "quantize/quantize.h"
#include "quantize/tile.cuh"

namespace sgmm {

// Computes one element: the activation, or with `kGradient` the gradient of x, or with `kForUp` too
// that of up.
template <bool kGated, bool kGradient, bool kForUp, class Function>
__device__ float fuse(Function function, float x, float up, float dy) {
  const ValueAndSlope gate = function(x);
  if constexpr (!kGated) return kGradient ? gate.slope * dy : gate.value;
  const ValueAndSlope up_factor = clip_up(function, up);
  if constexpr (!kGradient) return gate.value * up_factor.value;
  return (kForUp ? gate.value * up_factor.slope : gate.slope * up_factor.value) * dy;
}

// Rounds float32 values as `Source::rounds_to_bf16` says.
template <DType kType>
__device__ void round_input(Vec8<kType>& x, const Source& source) {
  if constexpr (kType == DType::kF32) {
    if (!source.rounds_to_bf16) return;
    float values[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] = x[j];
    const auto narrow = Vec8<DType::kBF16>::round(values);
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] = narrow[j];
    x = Vec8<kType>::round(values);
  }
}

// Reads the input or its activation into registers. Vector i is zero unless `exists(i)`, and starts
// at element `offset(i)` of the input.
template <bool kActivated, DType kType, int kCount, class Exists, class Offset>
__device__ void load_values(Vec8<kType> (&values)[kCount], const Source& source, Exists exists,
                            Offset offset) {
  constexpr int kInFlight = kActivated ? 4 / Vec8<kType>::kChunks : kCount;
  const bool gated = kActivated && source.activation.gated;
#pragma unroll
  for (int first = 0; first < kCount; first += kInFlight) {
    Vec8<kType> up[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      values[first + i] = {};
      if (!exists(first + i)) continue;
      values[first + i] = Vec8<kType>::load(source.x, offset(first + i));
      if (gated) up[i] = Vec8<kType>::load(source.up, offset(first + i));
    }
    if constexpr (kActivated) {
      with_function(source.activation, [&](auto function) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (!exists(first + i)) continue;
          float activated[8];
#pragma unroll
          for (int j = 0; j < 8; ++j) {
            const float factor = gated ? clip_up(function, up[i][j]).value : 1.f;
            activated[j] = function(values[first + i][j]).value * factor;
          }
          values[first + i] = Vec8<kType>::round(activated);
        }
      });
    } else {
#pragma unroll
      for (auto& vec : values) round_input(vec, source);
    }
  }
}

template <DType kType, bool kActivated, bool kGated, bool kGradient, bool kForUp = false>
__device__ void fill_fused(SharedTile<kType>& tile, const Source& source, const Window& window,
                           bool summing, float (&sums)[8]) {
  // A thread loads as many rows at a time as 32 registers hold.
  constexpr int kInputs = 1 + kGated + kGradient;
  constexpr int kRowsInFlight = 8 / Vec8<kType>::kChunks / (kInputs == 3 ? 4 : kInputs);
  const int col = window.col + fill_col() - (kForUp ? source.up_from : 0);
  // The gradient of up depends on the value of up only if that is clipped.
  const bool reads_up = kGated && (!kForUp || source.activation.limit < INFINITY);
  const int rows = fill_col() < window.cols ? window.rows : 0;
#pragma unroll 1
  for (int first = fill_row(); first < kTile; first += kRowsInFlight * kFillRows) {
    Vec8<kType> x[kRowsInFlight] = {}, up[kRowsInFlight] = {}, dy[kRowsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int64_t row = window.row + first + i * kFillRows;
      if (first + i * kFillRows >= rows) continue;
      x[i] = Vec8<kType>::load(source.x, row * source.x_pitch + col);
      if (reads_up) up[i] = Vec8<kType>::load(source.up, row * source.x_pitch + col);
      if (kGradient) dy[i] = Vec8<kType>::load(source.dy, row * source.dy_pitch + col);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if constexpr (!kActivated) round_input(x[i], source);
      float values[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) values[j] = x[i][j];
      if constexpr (kActivated) {
        // Every fusion takes zeros to zero, so rows past the window need no mask.
        with_function(source.activation, [&](auto function) {
#pragma unroll
          for (int j = 0; j < 8; ++j) {
            values[j] = fuse<kGated, kGradient, kForUp>(function, values[j], up[i][j], dy[i][j]);
          }
        });
        x[i] = Vec8<kType>::round(values);
      }
      tile.put(first + i * kFillRows, fill_col(), x[i]);
      if (!summing) continue;
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = __fadd_rn(sums[j], values[j]);
    }
  }
}

// Fills a tile with gathered rows, each times its router weight if there are any. `sums` is as in
// `fill`.
template <DType kType>
__device__ void fill_gathered(SharedTile<kType>& tile, const Source& source, const Window& window,
                              bool summing, float (&sums)[8]) {
  constexpr int kRowsInFlight = 8 / Vec8<kType>::kChunks;
  const int rows = fill_col() < window.cols ? window.rows : 0;
#pragma unroll 1
  for (int first = fill_row(); first < kTile; first += kRowsInFlight * kFillRows) {
    unsigned tokens[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int row = first + i * kFillRows;
      tokens[i] = row < rows ? __ldg(source.gather.rows + window.row + row) : -1;
    }
    Vec8<kType> x[kRowsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (tokens[i] >= source.gather.source_rows) continue;
      x[i] = Vec8<kType>::load(source.x,
                               int64_t{tokens[i]} * source.x_pitch + window.col + fill_col());
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int row = first + i * kFillRows;
      if (source.router_weights || summing) {
        const float router_weight = source.router_weights && row < rows
                                        ? __ldg(source.router_weights + window.row + row)
                                        : 1.f;
        float values[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          values[j] = __fmul_rn(x[i][j], router_weight);
          sums[j] = __fadd_rn(sums[j], values[j]);
        }
        x[i] = Vec8<kType>::round(values);
      }
      tile.put(row, fill_col(), x[i]);
    }
  }
}

// Fills a tile from rows that are not gathered. If `summing`, it also adds the unrounded values of
// this thread's eight columns to `sums`, for the bias's gradient.
template <DType kType, bool kMayBeGated>
__device__ void fill(SharedTile<kType>& tile, const Source& source, const Window& window,
                     bool summing, float (&sums)[8]) {
  if (source.activation.family == Activation::Family::kNone) {
    return fill_fused<kType, false, false, false>(tile, source, window, summing, sums);
  }
  if (kMayBeGated && source.activation.gated) {
    if (!source.dy)
      return fill_fused<kType, true, true, false>(tile, source, window, summing, sums);
    if (window.col + fill_col() >= source.up_from) {
      return fill_fused<kType, true, true, true, true>(tile, source, window, summing, sums);
    }
    return fill_fused<kType, true, true, true>(tile, source, window, summing, sums);
  }
  if (source.dy) return fill_fused<kType, true, false, true>(tile, source, window, summing, sums);
  fill_fused<kType, true, false, false>(tile, source, window, summing, sums);
}

}  // namespace sgmm

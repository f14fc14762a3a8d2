// Fills a tile with the value to quantize: the input, its activation, or its gradient.
#pragma once

#include "common/activations.cuh"
#include "quantize/quantize.h"
#include "quantize/tile.cuh"

namespace sgmm {

template <bool kGated, bool kGradient, bool kForUp, class Function>
__device__ float fuse(Function function, float x, float up, float dy) {
  const Point gate = function(x);
  if constexpr (!kGated) return kGradient ? gate.slope * dy : gate.value;
  const Point other = clip_up(function, up);
  if constexpr (!kGradient) return gate.value * other.value;
  return (kForUp ? gate.value * other.slope : gate.slope * other.value) * dy;
}

template <DType kType, bool kActivated, bool kGated, bool kGradient, bool kForUp = false>
__device__ void fill_fused(SharedTile<kType>& tile, const Source& source, const Window& window,
                           bool summing, float (&sums)[8]) {
  // As many rows in flight as 32 registers hold.
  constexpr int kInputs = 1 + kGated + kGradient;
  constexpr int kBatch = 8 / Eight<kType>::kChunks / (kInputs == 3 ? 4 : kInputs);
  const int col = window.col + fill_col() - (kForUp ? source.up_from : 0);
  // Its own gradient depends on `up` only through the clamp.
  const bool reads_up = kGated && (!kForUp || source.activation.limit < INFINITY);
  const int rows = fill_col() < window.cols ? window.rows : 0;
#pragma unroll 1
  for (int first = fill_row(); first < kTile; first += kBatch * kFillRows) {
    Eight<kType> x[kBatch] = {}, up[kBatch] = {}, dy[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t row = window.row + first + i * kFillRows;
      if (first + i * kFillRows >= rows) continue;
      x[i] = Eight<kType>::load(source.x, row * source.x_pitch + col);
      if (reads_up) up[i] = Eight<kType>::load(source.up, row * source.x_pitch + col);
      if (kGradient) dy[i] = Eight<kType>::load(source.dy, row * source.dy_pitch + col);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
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
        x[i] = Eight<kType>::round(values);
      }
      tile.put(first + i * kFillRows, fill_col(), x[i]);
      if (!summing) continue;
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = __fadd_rn(sums[j], values[j]);
    }
  }
}

// Fills a tile with gathered rows, each times its weight if there are any. `sums` is as in `fill`.
template <DType kType>
__device__ void fill_gathered(SharedTile<kType>& tile, const Source& source, const Window& window,
                              bool summing, float (&sums)[8]) {
  constexpr int kBatch = 8 / Eight<kType>::kChunks;
  const int rows = fill_col() < window.cols ? window.rows : 0;
#pragma unroll 1
  for (int first = fill_row(); first < kTile; first += kBatch * kFillRows) {
    unsigned tokens[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * kFillRows;
      tokens[i] = row < rows ? __ldg(source.gather.rows + window.row + row) : -1;
    }
    Eight<kType> x[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (tokens[i] >= source.gather.source_rows) continue;
      x[i] = Eight<kType>::load(source.x,
                                int64_t{tokens[i]} * source.x_pitch + window.col + fill_col());
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * kFillRows;
      if (source.weights || summing) {
        const float weight =
            source.weights && row < rows ? __ldg(source.weights + window.row + row) : 1.f;
        float values[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          values[j] = __fmul_rn(x[i][j], weight);
          sums[j] = __fadd_rn(sums[j], values[j]);
        }
        x[i] = Eight<kType>::round(values);
      }
      tile.put(row, fill_col(), x[i]);
    }
  }
}

// If `summing`, adds the unrounded values of this thread's eight columns to `sums`.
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

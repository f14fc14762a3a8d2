// A quantizer's work item: where it lies in the input, and where it goes in each output.
#pragma once

#include "quantize/tile.cuh"

namespace sgmm {

// One work item: 128 columns of one tile of rows.
struct Item {
  int tile, group;
  int row_in_matrix;
  Window window;
};

// Where a tile goes in one output. The output's rows run along the quantized axis, so columnwise
// they are the tile's columns.
struct Destination {
  int group;
  int64_t row, square_row, group_scale_row;  // its first row in the data and in each kind of scale
  int rows;
  int position, length;  // its first element within a row, and how many it has
};

__device__ inline Destination destination_of(const Quantization& job, const Item& item, Axis axis) {
  const Window& window = item.window;
  if (axis == kRowwise) {
    return {item.group, window.row, item.tile, window.row, window.rows, window.col, window.cols};
  }
  // Columnwise, each tile of a ragged matrix is a matrix of its own, and is written whole.
  const int64_t matrix = job.bounds.spans ? item.tile : item.group;
  return {item.group,
          matrix * job.cols + window.col,
          matrix * ceil_div(job.cols, kTile) + window.col / kTile,
          int64_t{item.group} * job.cols + window.col,
          window.cols,
          item.row_in_matrix,
          job.bounds.spans ? kTile : window.rows};
}

// Non-negative floats have the same order as their bits, with NaN above them all.
__device__ inline void atomic_max(float* amax, float value) {
  atomicMax(reinterpret_cast<unsigned*>(amax), __float_as_uint(value));
}

}  // namespace sgmm

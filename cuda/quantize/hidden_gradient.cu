// The backward pass between a layer's two projections, in one read of its inputs.
//
// A CTA takes 128 rows by 128 hidden columns. It recomputes the activation, and makes three values:
// the gradient of the gate half, that of the up half, and the hidden rows. It quantizes them
// rowwise from registers, and columnwise through shared memory.
#include "quantize/dbias.cuh"
#include "quantize/hidden_values.cuh"
#include "quantize/schedule.cuh"

namespace sgmm {
namespace {

using enum HiddenGradient::Value;
constexpr int kValues = HiddenGradient::kValues;

// Three float32 tiles would not fit in every GPU's shared memory, so float32 takes a pass for each.
template <DType kType>
constexpr int kTilesAtOnce = kType == DType::kF32 ? 1 : kValues;

template <DType kType>
union Shared {
  SharedTile<kType> tiles[kTilesAtOnce<kType>];
  TileSums sums[2];
};

struct Identity {
  __device__ ValueAndSlope operator()(float x) const { return {x, 1.f}; }
};

// As `write_rowwise`, for results that are upcast.
template <int kBlock, DType kType>
__device__ void write_upcast_rows(const Vec8<kType> (&values)[kValues][1],
                                  const HiddenGradient& job, bool exists, int64_t element) {
  const auto largest = amax_of_halves<kBlock>(values);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (uint8_t* const data = job.results[half].rowwise.data; data && exists)
      through_e4m3<kBlock>(values[half][0], fabsf(largest[half])).store(data, element);
  }
}

// Computes the three values, and leaves this pass's in shared memory for the columnwise results.
// Pass 0 also stores every other result.
template <DType kType, DType kGradientType, bool kSumming>
__device__ void fill_tiles(Shared<kType>& shared, const HiddenGradient& job, const Window& window,
                           int pass, float (&sums)[2][8]) {
  constexpr int kRowsInFlight = bits_of(kGradientType) == 16 && !kSumming ? 4 : 2;
  const int col = window.col + fill_col(), rows = fill_col() < window.cols ? window.rows : 0;
#pragma unroll 1
  for (int first = fill_row(); first < kTile; first += kRowsInFlight * kFillRows) {
    Vec8<kType> x[kRowsInFlight] = {}, up[kRowsInFlight] = {};
    Vec8<kGradientType> dh[kRowsInFlight] = {};
    float router_weights[kRowsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int64_t row = window.row + first + i * kFillRows;
      if (first + i * kFillRows >= rows) continue;
      x[i] = Vec8<kType>::load(job.x, row * job.x_pitch + col);
      if (job.up) up[i] = Vec8<kType>::load(job.up, row * job.x_pitch + col);
      dh[i] = Vec8<kGradientType>::load(job.dh, row * job.cols + col);
      router_weights[i] = job.router_weights ? __ldg(job.router_weights + row) : 1.f;
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      // Every activation takes zeros to zero, so rows past the window need no mask.
      const int own_row = first + i * kFillRows;
      const int64_t row = window.row + own_row;
      const bool writing = pass == 0 && own_row < rows;
      float values[kValues][8], dot;
      const auto apply = [&](auto function) {
        dot = differentiate(function, job.activation.gated, x[i], up[i], dh[i], router_weights[i],
                            job.weigh_hidden ? router_weights[i] : 1.f, values);
      };
      job.activation.family == Activation::Family::kNone ? apply(Identity{})
                                                         : with_function(job.activation, apply);
      dot = sum_in_lanes<kTile / 8>(dot);
      if (writing && fill_col() == 0 && job.router_weights) {
        job.router_weight_grads[row * ceil_div(job.cols, kTile) + window.col / kTile] = dot;
      }
      Vec8<kType> rounded[kValues][1];
#pragma unroll
      for (int value = 0; value < kValues; ++value) {
        const HiddenGradient::Result& result = job.results[value];
        rounded[value][0] = Vec8<kType>::round(values[value]);
        if (result.plain && writing)
          rounded[value][0].store(result.plain, row * result.pitch + col);
        if (result.columnwise.data && value / kTilesAtOnce<kType> == pass) {
          shared.tiles[value % kTilesAtOnce<kType>].put(own_row, fill_col(), rounded[value][0]);
        }
        if (kSumming && value != kHidden && pass == 0) {
#pragma unroll
          for (int j = 0; j < 8; ++j)
            sums[value % 2][j] = __fadd_rn(sums[value % 2][j], values[value][j]);
        }
      }
      const LocalOutput& rowwise = job.results[kGateGradient].rowwise;
      if (!rowwise.data) continue;
      with_block(rowwise, [&](auto block) {
        const unsigned pitch = rowwise.pitch, first_col = col;
        if (rowwise.is_upcast())
          return write_upcast_rows<block.value>(rounded, job, writing, row * pitch + first_col);
        write_rowwise<block.value>(rounded, job, writing, row * rowwise.pitch + first_col,
                                   row * ceil_div(pitch, block.value) + first_col / block.value,
                                   first_col % block.value == 0);
      });
    }
  }
}

extern __shared__ uint4 shared_memory[];

template <DType kType, DType kGradientType, bool kSumming>
__global__ void __launch_bounds__(kQuantizeThreads, 2)
    hidden_gradient(const __grid_constant__ HiddenGradient job) {
  auto& shared = *reinterpret_cast<Shared<kType>*>(shared_memory);
  const Span tiles = live_tiles(job.bounds);
  const unsigned strips = ceil_div(job.cols, kTile), count = tiles.size * strips;
  const Span items = own_range(count);
  for (int item = items.start; item < items.end(); ++item) {
    // Tiles are visited last to first. L2 still holds the end of the previous GEMM's result, and
    // the next GEMM starts at the front.
    const unsigned index = count - 1 - item;
    const int tile = tiles.start + index / strips, col = index % strips * kTile;
    const Span rows = find_row_tile(job.bounds, tile).rows;
    if (warp_uniform(rows.size) == 0) continue;
    const Window window{rows.start, rows.size, col, min(job.cols - col, kTile)};
    float sums[2][8] = {};
#pragma unroll 1
    for (int pass = 0; pass < kValues / kTilesAtOnce<kType>; ++pass) {
      if (pass > 0 && !job.results[pass].columnwise.data) continue;
      fill_tiles<kType, kGradientType, kSumming>(shared, job, window, pass, sums);
      __syncthreads();
#pragma unroll 1
      for (int own = 0; own < kTilesAtOnce<kType>; ++own) {
        const LocalOutput& output = job.results[pass + own].columnwise;
        if (output.data) write_columns(shared.tiles[own], output, tile, window);
      }
      __syncthreads();
    }
    if constexpr (kSumming) {
      for (const int half : {0, 1}) shared.sums[half].collect(sums[half]);
      __syncthreads();
      for (int half = 0; half <= job.activation.gated; ++half) {
        float* tile_sums = job.tile_sums + int64_t{tile} * job.bias_cols();
        shared.sums[half].store(tile_sums + half * job.cols + col, window.cols);
      }
      __syncthreads();
    }
  }
}

template <DType kType, DType kGradientType, bool kSumming>
void launch_as(const HiddenGradient& job, cudaStream_t stream) {
  const int64_t items = int64_t{job.bounds.tiles()} * ceil_div(job.cols, kTile);
  require(items < (int64_t{1} << 31), "the input has more than 2^31 tiles");
  launch<hidden_gradient<kType, kGradientType, kSumming>>(capped_grid(items), kQuantizeThreads,
                                                          sizeof(Shared<kType>), stream, job);
}

}  // namespace

void launch_hidden_gradient(const HiddenGradient& job, cudaStream_t stream) {
  with_plain_format(job.dtype, [&](auto type) {
    constexpr DType kGradientType = unweighted_dtype(type.value);
    if (!job.dbias) return launch_as<type.value, kGradientType, false>(job, stream);
    launch_as<type.value, kGradientType, true>(job, stream);
    launch_sum_tiles(job.bounds, job.bias_cols(), job.tile_sums, job.dbias, stream);
  });
}

}  // namespace sgmm

// The general quantizer, for a ragged matrix or a batch of matrices. A CTA loads one 128 x 128 tile
// into shared memory, applying any activation on the way, and writes it rowwise, columnwise or
// both.
//
// A scale for a whole group or row needs an amax over many tiles. Where amax_rows.cu and
// amax_groups.cu do not apply, that takes three launches: one measures the amax values, one
// quantizes, and `finish_group_scales` turns them into scales.
#include "quantize/dbias.cuh"
#include "quantize/outputs.cuh"
#include "quantize/schedule.cuh"

namespace sgmm {
namespace {

constexpr int kZeroingCtas = 512;

template <DType kType>
struct Shared {
  SharedTile<kType> tile;
  TileSums sums;
  unsigned warp_maxima[kQuantizeThreads / 32];
};

__device__ Item locate(const Quantization& job, int tile, int col) {
  const int cols = min(job.cols - col, kTile);
  if (job.bounds.spans) {
    const RowTile range = find_row_tile(job.bounds, tile);
    return {tile, range.group, 0, {range.rows.start, range.rows.size, col, cols}};
  }
  const int matrix = tile / job.tiles_per_matrix(), row = tile % job.tiles_per_matrix() * kTile;
  const int rows = min(job.bounds.rows - row, kTile);
  return {tile, matrix, row, {int64_t{matrix} * job.bounds.rows + row, rows, col, cols}};
}

// Skips the tiles of a buffer's dead head and tail, unless they have to be written.
__device__ Span tiles_to_visit(const Quantization& job, bool writing_unused) {
  return !job.bounds.spans || writing_unused ? Span{0, job.tiles()} : live_tiles(job.bounds);
}

template <DType kType>
__device__ void measure(Shared<kType>& shared, const Quantization& job, const Item& item,
                        float amax) {
#pragma unroll 1
  for (int axis = kRowwise; axis <= kColumnwise; ++axis) {
    const Output& output = job.outputs[axis];
    if (output.group_scale_per_row) {
      measure_rows(shared.tile, Axis(axis), output, destination_of(job, item, Axis(axis)));
    } else if (output.group_scale && threadIdx.x == 0) {
      atomic_max(output.group_scale + item.group, amax);
    }
  }
}

template <DType kType>
__device__ void write(Shared<kType>& shared, const Quantization& job, const Item& item,
                      float amax) {
  const Window& window = item.window;
#pragma unroll
  for (int axis = kRowwise; axis <= kColumnwise; ++axis) {
    if (!job.outputs[axis].data) continue;
    write_rows(shared.tile, Axis(axis), job.outputs[axis], destination_of(job, item, Axis(axis)),
               amax);
  }
  if (job.dbias) {
    shared.sums.store(job.tile_sums + int64_t{item.tile} * job.cols + window.col, window.cols);
  }
  if (!job.plain || fill_col() >= window.cols) return;
  for (int row = fill_row(); row < window.rows; row += kFillRows) {
    shared.tile.get(row, fill_col())
        .store(job.plain, (window.row + row) * job.cols + window.col + fill_col());
  }
}

__device__ bool needs_tile_amax(const Output& output, bool measuring) {
  return measuring ? output.group_scale && !output.group_scale_per_row : output.square;
}

extern __shared__ uint4 shared_memory[];

// With `measuring`, the kernel only finds the amax values that group scales need.
template <DType kType, bool kGathering>
__global__ void __launch_bounds__(kQuantizeThreads, kType == DType::kF32 ? 3 : 4)
    quantize(const __grid_constant__ Quantization job, const bool measuring) {
  auto& shared = *reinterpret_cast<Shared<kType>*>(shared_memory);
  const bool zeroing = job.zeroes_dead_rows() && !measuring;
  if (zeroing && blockIdx.x < kZeroingCtas) {
    const Worker worker = warp_among_ctas(kZeroingCtas);
    zero_padding_rows(job.bounds, job.outputs[kRowwise], worker);
    if (job.plain) fill_dead_rows(job.bounds, job.plain, bytes_of(kType, job.cols), 0, worker);
  }
  const bool writing_unused = zeroing && job.outputs[kColumnwise].data;
  const bool summing = job.dbias && !measuring;
  const Span tiles = tiles_to_visit(job, writing_unused);
  const unsigned strips = ceil_div(job.cols, kTile);
  const Span range = own_range(tiles.size * strips);
  const unsigned end = kGathering ? range.end() : tiles.size * strips;
  for (unsigned index = kGathering ? range.start : blockIdx.x; index < end;
       index += kGathering ? 1 : gridDim.x) {
    int2 at{int(index / strips), int(index % strips)};
    // The order by panels suits a columnwise result only. It would scatter the stores of whole
    // rows.
    if (kGathering && !job.plain && !job.outputs[kRowwise].data) {
      at = gathered_item(index, tiles.size, strips, job.source.gather.source_rows, kType);
    }
    const Item item = locate(job, tiles.start + at.x, at.y * kTile);
    if (warp_uniform(item.window.rows) == 0 && !writing_unused) continue;
    float sums[8] = {};
    if constexpr (kGathering) {
      fill_gathered(shared.tile, job.source, item.window, summing, sums);
    } else {
      fill<kType, true>(shared.tile, job.source, item.window, summing, sums);
    }
    if (summing) shared.sums.collect(sums);
    __syncthreads();
    const bool whole = needs_tile_amax(job.outputs[kRowwise], measuring) ||
                       needs_tile_amax(job.outputs[kColumnwise], measuring);
    const float amax = whole ? tile_amax(shared.tile, shared.warp_maxima) : 0.f;
    if (measuring) {
      measure(shared, job, item, amax);
    } else {
      write(shared, job, item, amax);
    }
    __syncthreads();
  }
}

__global__ void finish_group_scales(const Output output) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= output.group_scale_count) return;
  output.group_scale[index] =
      __uint_as_float(group_scale_of(output, output.group_scale[index]).bits);
}

template <DType kType>
void launch_tiles(const Quantization& job, bool measuring, cudaStream_t stream) {
  const int64_t items = job.items();
  // In a gated gradient, two CTAs read the same inputs, one for each half. They share them in L2
  // only if they run together, and CTAs that take several tiles drift apart.
  const bool capped = job.bounds.spans && !(job.source.activation.gated && job.source.dy);
  const int64_t ctas = capped ? capped_grid(items) : items;
  if (job.source.gather.present()) {
    return launch<quantize<kType, true>>(ctas, kQuantizeThreads, sizeof(Shared<kType>), stream, job,
                                         measuring);
  }
  launch<quantize<kType, false>>(ctas, kQuantizeThreads, sizeof(Shared<kType>), stream, job,
                                 measuring);
}

}  // namespace

void launch_quantize(const Quantization& whole, cudaStream_t stream) {
  require(whole.items() < (int64_t{1} << 31), "the input has more than 2^31 tiles");
  const Quantization job =
      whole.swizzled
          ? whole
          : launch_amax_groups(launch_amax_rows(launch_dispatch(whole, stream), stream), stream);
  if (!job.outputs[kRowwise].data && !job.outputs[kColumnwise].data && !job.plain && !job.dbias)
    return;
  if (launch_weights(job, stream)) return;
  const auto pass = [&](bool measuring) {
    with_plain_format(job.source.dtype,
                      [&](auto type) { launch_tiles<type.value>(job, measuring, stream); });
  };
  for (const Output& output : job.outputs) {
    if (!output.group_scale) continue;
    check_cuda(
        cudaMemsetAsync(output.group_scale, 0, output.group_scale_count * sizeof(float), stream),
        "cudaMemsetAsync");
  }
  if (job.outputs[kRowwise].group_scale || job.outputs[kColumnwise].group_scale) pass(true);
  job.swizzled ? launch_swizzling(job, stream) : pass(false);
  for (const Output& output : job.outputs) {
    if (!output.group_scale) continue;
    launch<finish_group_scales>(ceil_div(output.group_scale_count, 256), 256, 0, stream, output);
  }
  if (job.dbias) launch_sum_tiles(job.bounds, job.cols, job.tile_sums, job.dbias, stream);
}

}  // namespace sgmm

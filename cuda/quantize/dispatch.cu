// The common ways to bring tokens into sorted order. Each token has several rows, so memory is not
// the limit here, and the grouped quantizer would spend twice the time on instructions.
#include <algorithm>

#include "common/launch.h"
#include "pipeline/cp_async.cuh"
#include "quantize/columns.cuh"
#include "quantize/schedule.cuh"

namespace sgmm {
namespace {

constexpr int kWarps = 4, kWarpCols = 32 * kPiece;

// Reads 512 columns of one token in each warp, and writes them to each of the token's rows: as they
// are if `kBlock` is 0, and otherwise quantized rowwise.
template <DType kType, int kBlock>
__global__ void __launch_bounds__(32 * kWarps)
    scatter_rows(const __grid_constant__ Quantization job, const LocalOutput output) {
  const Source& source = job.source;
  const unsigned runs = ceil_div(job.cols, kWarpCols),
                 index = blockIdx.x * kWarps + threadIdx.x / 32;
  const unsigned token = index / runs;
  if (token >= source.gather.source_rows) return;
  const auto col = [&](int eight) {
    return index % runs * kWarpCols +
           (kBlock ? kPiece * lane_index() + 8 * eight : 8 * lane_index() + 256 * eight);
  };
  for (int first = 0; first < source.rows_per_token; first += 32) {
    const int choice = first + lane_index();
    const unsigned own_row =
        choice < source.rows_per_token
            ? __ldg(source.scatter + int64_t{token} * source.rows_per_token + choice)
            : -1;
    unsigned live = __ballot_sync(kWholeWarp, own_row < job.bounds.rows);
    if (!live) continue;
    const auto for_each_row = [&](auto write) {
      for (; live; live &= live - 1)
        write(int64_t{__shfl_sync(kWholeWarp, own_row, __ffs(live) - 1)});
    };
    Eight<kType> eights[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (col(i) < job.cols)
        eights[i] = Eight<kType>::load(source.x, int64_t{token} * job.cols + col(i));
    }
    if constexpr (kBlock == 0) {
      for_each_row([&](int64_t row) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (col(i) < job.cols) eights[i].store(job.plain, row * job.cols + col(i));
        }
      });
    } else {
      Piece values;
#pragma unroll
      for (int i = 0; i < kPiece; ++i) values[i] = eights[i / 8][i % 8];
      const LocalScale<kBlock> local(block_amax(values, kBlock));
      const uint4 codes = encode_as<DType::kE4M3>(values, local.scale.inverse);
      for_each_row([&](int64_t row) {
        if (col(0) >= job.cols) return;
        *reinterpret_cast<uint4*>(output.data + row * job.cols + col(0)) = codes;
        if (col(0) % kBlock == 0)
          local.store(output, row * ceil_div(job.cols, kBlock) + col(0) / kBlock);
      });
    }
  }
}

// Gathers a tile of 16-bit rows into shared memory, and quantizes it columnwise.
template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads, 4)
    gather_columns(const __grid_constant__ Quantization job, const LocalOutput output) {
  __shared__ SharedTile<kType> shared;
  const Gather& gather = job.source.gather;
  const Span tiles = live_tiles(job.bounds);
  const unsigned strips = ceil_div(job.cols, kTile);
  const Span items = own_run(tiles.size * strips);
  for (int index = items.start; index < items.end(); ++index) {
    const int2 item = gathered_item(index, tiles.size, strips, gather.source_rows, kType);
    const Span rows = find_run(job.bounds, tiles.start + item.x).rows;
    if (uniform(rows.size) == 0) continue;
    const Window window{rows.start, rows.size, item.y * kTile,
                        min(job.cols - item.y * kTile, kTile)};
    unsigned tokens[kTile / kFillRows];
#pragma unroll
    for (int i = 0; i < kTile / kFillRows; ++i) {
      const int row = fill_row() + i * kFillRows;
      tokens[i] = row < rows.size ? __ldg(gather.rows + rows.start + row) : -1;
    }
#pragma unroll
    for (int i = 0; i < kTile / kFillRows; ++i) {
      cp_async_row(shared_address(shared.chunk_at(fill_row() + i * kFillRows, fill_col())),
                   static_cast<const uint16_t*>(job.source.x) + window.col + fill_col(),
                   2 * job.cols, tokens[i], fill_col() < window.cols ? gather.source_rows : 0);
    }
    cp_async_wait_all();
    __syncthreads();
    write_columns(shared, output, tiles.start + item.x, window);
    __syncthreads();
  }
}

bool is_local_e4m3(const Output& output) {
  return output.data && output.element == DType::kE4M3 && output.rule == Rule::kPowerOfTwo &&
         !output.square;
}

LocalOutput as_local(const Output& output, int cols) {
  return {static_cast<uint8_t*>(output.data), output.scales, cols, output.block};
}

template <int kBlock>
void launch_scatter(const Quantization& job, const LocalOutput& output, cudaStream_t stream) {
  const int64_t warps = int64_t{job.source.gather.source_rows} * ceil_div(job.cols, kWarpCols);
  require(warps < (int64_t{1} << 31), "the input has too many tokens");
  with_plain_format(job.source.dtype, [&](auto type) {
    launch<scatter_rows<type.value, kBlock>>(ceil_div(warps, kWarps), 32 * kWarps, 0, stream, job,
                                             output);
  });
}

}  // namespace

Quantization launch_dispatch(Quantization job, cudaStream_t stream) {
  if (!job.source.gather.present() || job.source.weights || job.define_dead) return job;
  Output &rows = job.outputs[kRowwise], &columns = job.outputs[kColumnwise];
  // With one row for each token, one pass for both axes reads the least.
  if (job.source.rows_per_token == 1 && rows.data && columns.data) return job;
  if (is_local_e4m3(columns) && bits_of(job.source.dtype) == 16) {
    const int64_t items = int64_t{job.tiles()} * ceil_div(job.cols, kTile);
    const int cap = kCtasPerSm * device_attribute(cudaDevAttrMultiProcessorCount);
    with_format<DType::kBF16, DType::kF16>(job.source.dtype, [&](auto type) {
      launch<gather_columns<type.value>>(std::min<int64_t>(items, cap), kQuantizeThreads, 0, stream,
                                         job, as_local(columns, job.cols));
    });
    columns = {};
  }
  if (!job.source.scatter) return job;
  if (is_local_e4m3(rows)) {
    const auto scatter = rows.block == kTile ? launch_scatter<kTile> : launch_scatter<32>;
    scatter(job, as_local(rows, job.cols), stream);
    rows = {};
  }
  if (job.plain) launch_scatter<0>(job, {}, stream);
  job.plain = nullptr;
  return job;
}

}  // namespace sgmm

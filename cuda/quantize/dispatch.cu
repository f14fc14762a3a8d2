// Fast paths for dispatch, which copies each token to its rows in the order sorted by expert.
//
// A token has several rows, so few bytes are read for each one written. The general quantizer of
// grouped.cu would then be bound by its instructions, and take twice as long.
#include "pipeline/cp_async.cuh"
#include "quantize/columns.cuh"
#include "quantize/schedule.cuh"

namespace sgmm {
namespace {

constexpr int kWarps = 4, kWarpCols = 32 * kFragmentSize;

// Reads the stored scale of one element of an E4M3 token.
template <int kBlock>
__device__ auto stored_scale(const Quantization& job, int64_t token, unsigned col) {
  return __ldg(static_cast<const typename LocalScale<kBlock>::Stored*>(job.source.scales) +
               token * ceil_div(job.cols, kBlock) + col / kBlock);
}

// Each warp reads 512 columns of one token, and writes them to each of the token's rows. It
// quantizes them rowwise in blocks of `kBlock`, unless the token is E4M3 already. With a `kBlock`
// of 0 it writes upcast rows if `output` has those, and else plain rows.
template <DType kType, int kBlock>
__global__ void __launch_bounds__(32 * kWarps)
    scatter_rows(const __grid_constant__ Quantization job, const LocalOutput output) {
  const Source& source = job.source;
  const unsigned warps_per_token = ceil_div(job.cols, kWarpCols),
                 index = blockIdx.x * kWarps + threadIdx.x / 32;
  const unsigned token = index / warps_per_token;
  if (token >= source.gather.source_rows) return;
  const auto col = [&](int vec) {
    return index % warps_per_token * kWarpCols +
           (kBlock ? kFragmentSize * lane_index() + 8 * vec : 8 * lane_index() + 256 * vec);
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
    const auto write_fragment = [&](uint4 codes, uint32_t scale) {
      for_each_row([&](int64_t row) {
        if (col(0) >= job.cols) return;
        *reinterpret_cast<uint4*>(output.data + row * job.cols + col(0)) = codes;
        if constexpr (kBlock > 0) {
          if (col(0) % kBlock == 0) {
            static_cast<typename LocalScale<kBlock>::Stored*>(
                output.scales)[row * ceil_div(job.cols, kBlock) + col(0) / kBlock] = scale;
          }
        }
      });
    };
    if constexpr (kType == DType::kE4M3) {
      const unsigned at = min(col(0), job.cols - kFragmentSize);
      write_fragment(__ldg(static_cast<const uint4*>(source.x) +
                           (int64_t{token} * job.cols + at) / kFragmentSize),
                     stored_scale<kBlock>(job, token, at));
    } else {
      Vec8<kType> vectors[2] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (col(i) < job.cols)
          vectors[i] = Vec8<kType>::load(source.x, int64_t{token} * job.cols + col(i));
      }
      if constexpr (kBlock == 0) {
        const auto write_vectors = [&](const auto& values, void* data) {
          for_each_row([&](int64_t row) {
#pragma unroll
            for (int i = 0; i < 2; ++i) {
              if (col(i) < job.cols) values[i].store(data, row * job.cols + col(i));
            }
          });
        };
        if (!output.is_upcast()) {
          write_vectors(vectors, job.plain);
          continue;
        }
        with_block(output, [&](auto block) {
          const auto amax = largest_in_lanes<block.value / 8>(
              Vec2<kType>::round({vectors[0].amax(), vectors[1].amax()}));
          const Vec8<DType::kBF16> upcast[] = {
              through_e4m3<block.value>(vectors[0], fabsf(amax[0])),
              through_e4m3<block.value>(vectors[1], fabsf(amax[1]))};
          write_vectors(upcast, output.data);
        });
      } else {
        Fragment values;
#pragma unroll
        for (int i = 0; i < kFragmentSize; ++i) values[i] = vectors[i / 8][i % 8];
        const LocalScale<kBlock> local(block_amax(values, kBlock));
        write_fragment(encode_as<DType::kE4M3>(values, local.scale.inverse), local.scale.bits);
      }
    }
  }
}

using TokensOfThread = unsigned[kTile / kFillRows];

// Fills a tile with the values of E4M3 tokens, which BF16 holds exactly.
template <int kBlock>
__device__ void fill_dequantized(SharedTile<DType::kBF16>& tile, const Quantization& job,
                                 const TokensOfThread& tokens, unsigned col) {
  uint2 codes[kTile / kFillRows] = {};
  uint32_t scales[kTile / kFillRows] = {};
#pragma unroll
  for (int i = 0; i < kTile / kFillRows; ++i) {
    if (col >= job.cols || tokens[i] >= job.source.gather.source_rows) continue;
    codes[i] =
        __ldg(static_cast<const uint2*>(job.source.x) + (int64_t{tokens[i]} * job.cols + col) / 8);
    scales[i] = stored_scale<kBlock>(job, tokens[i], col);
  }
#pragma unroll
  for (int i = 0; i < kTile / kFillRows; ++i) {
    const float scale = kBlock == kTile ? __uint_as_float(scales[i]) : upcast_e8m0(scales[i]);
    float values[8];
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      const float2 pair = upcast_pair<DType::kE4M3>((j < 4 ? codes[i].x : codes[i].y) >> j % 4 * 8);
      values[j] = pair.x * scale;
      values[j + 1] = pair.y * scale;
    }
    tile.put(fill_row() + i * kFillRows, fill_col(), Vec8<DType::kBF16>::round(values));
  }
}

// Gathers a tile of 16-bit or E4M3 rows into shared memory, and quantizes it columnwise.
template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads, 4)
    gather_columns(const __grid_constant__ Quantization job, const LocalOutput output) {
  __shared__ SharedTile<kType == DType::kE4M3 ? DType::kBF16 : kType> shared;
  const Gather& gather = job.source.gather;
  const Span tiles = live_tiles(job.bounds);
  const unsigned strips = ceil_div(job.cols, kTile);
  const Span items = own_range(tiles.size * strips);
  for (int index = items.start; index < items.end(); ++index) {
    const int2 item = gathered_item(index, tiles.size, strips, gather.source_rows, kType);
    const Span rows = find_row_tile(job.bounds, tiles.start + item.x).rows;
    if (warp_uniform(rows.size) == 0) continue;
    const Window window{rows.start, rows.size, item.y * kTile,
                        min(job.cols - item.y * kTile, kTile)};
    TokensOfThread tokens;
#pragma unroll
    for (int i = 0; i < kTile / kFillRows; ++i) {
      const int row = fill_row() + i * kFillRows;
      tokens[i] = row < rows.size ? __ldg(gather.rows + rows.start + row) : -1;
    }
    if constexpr (kType == DType::kE4M3) {
      with_block(output, [&](auto block) {
        fill_dequantized<block.value>(shared, job, tokens, window.col + fill_col());
      });
    } else {
#pragma unroll
      for (int i = 0; i < kTile / kFillRows; ++i) {
        cp_async_row(shared_address(shared.chunk_at(fill_row() + i * kFillRows, fill_col())),
                     static_cast<const uint16_t*>(job.source.x) + window.col + fill_col(),
                     2 * job.cols, tokens[i], fill_col() < window.cols ? gather.source_rows : 0);
      }
      cp_async_wait_all();
    }
    __syncthreads();
    write_columns(shared, output, tiles.start + item.x, window);
    __syncthreads();
  }
}

bool is_local_e4m3(const Output& output) {
  return output.data && output.element == DType::kE4M3 && output.rule == Rule::kPowerOfTwo &&
         !output.square;
}

bool is_upcast(const Output& output) { return output.data && output.element == DType::kBF16; }

LocalOutput as_local(const Output& output, int cols) {
  return {static_cast<uint8_t*>(output.data), output.scales, cols, output.block};
}

template <int kBlock>
void launch_scatter(const Quantization& job, const LocalOutput& output, cudaStream_t stream) {
  const int64_t warps = int64_t{job.source.gather.source_rows} * ceil_div(job.cols, kWarpCols);
  require(warps < (int64_t{1} << 31), "the input has too many tokens");
  const auto scatter = [&](auto type) {
    launch<scatter_rows<type.value, kBlock>>(ceil_div(warps, kWarps), 32 * kWarps, 0, stream, job,
                                             output);
  };
  if constexpr (kBlock > 0) {
    if (job.source.scales) return with_format<DType::kE4M3>(job.source.dtype, scatter);
  }
  with_plain_format(job.source.dtype, scatter);
}

// Whether the kernels here can do all of `job`, as they must for E4M3 tokens.
bool keeps_format(const Quantization& job) {
  const auto same = [&](const Output& output) {
    return !output.data || (is_local_e4m3(output) && output.block == job.source.block);
  };
  return job.source.scatter && !job.source.router_weights && !job.zero_padding && !job.plain &&
         !job.dbias && same(job.outputs[kRowwise]) && same(job.outputs[kColumnwise]);
}

}  // namespace

Quantization launch_dispatch(Quantization job, cudaStream_t stream) {
  const bool quantized = job.source.scales;
  require(!quantized || keeps_format(job), "E4M3 tokens can only be sorted, in their own format");
  if (!job.source.gather.present() || job.source.router_weights || job.zero_padding) return job;
  Output &rows = job.outputs[kRowwise], &columns = job.outputs[kColumnwise];
  // If each token has only one row, the general quantizer reads less, since it serves both axes at
  // once.
  if (job.source.rows_per_token == 1 && rows.data && columns.data && !quantized) return job;
  if ((is_local_e4m3(columns) || is_upcast(columns)) && bits_of(job.source.dtype) <= 16) {
    with_format<DType::kBF16, DType::kF16, DType::kE4M3>(job.source.dtype, [&](auto type) {
      launch<gather_columns<type.value>>(capped_grid(job.items()), kQuantizeThreads, 0, stream, job,
                                         as_local(columns, job.cols));
    });
    columns = {};
  }
  if (!job.source.scatter) return job;
  if (is_local_e4m3(rows) || is_upcast(rows)) {
    const auto scatter = is_upcast(rows)       ? launch_scatter<0>
                         : rows.block == kTile ? launch_scatter<kTile>
                                               : launch_scatter<32>;
    scatter(job, as_local(rows, job.cols), stream);
    rows = {};
  }
  if (job.plain) launch_scatter<0>(job, {}, stream);
  job.plain = nullptr;
  return job;
}

}  // namespace sgmm

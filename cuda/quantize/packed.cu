// MXFP8 quantization of packed matrices (see `PackedQuantization`). Each CTA takes one tile.
#include "common/launch.h"
#include "quantize/encode.cuh"
#include "quantize/fusions.cuh"

namespace sgmm {
namespace {

constexpr int kBlock = 32, kBlocksPerRow = kTile / kBlock;
constexpr int kTileElements = kTile * kTile, kTileScales = kTileElements / kBlock;

template <DType kType>
struct Shared {
  SharedTile<kType> tile;
  uint4 codes[kTile]
             [kFragmentsPerRow];  // columnwise elements, on their way back to row-major order
};

// A tile's matrix, and its position there. All five numbers count tiles.
struct PackedTile {
  int64_t first_tile;
  int rows, cols;
  int row, col;

  __device__ int64_t element(int tile_row, int position) const {
    return first_tile * kTileElements + int64_t{row * kTile + tile_row} * cols * kTile +
           col * kTile + position;
  }

  // The index of the scale of `block` in `tile_row`. With `swizzle`, each tile's 128 x 4 scales lie
  // together, in the order [row % 32][row / 32][block] that Blackwell's tensor cores read.
  __device__ int64_t scale(Axis axis, bool swizzle, int tile_row, int block) const {
    if (swizzle) {
      const int tile = axis == kRowwise ? row * cols + col : col * rows + row;
      return (first_tile + tile) * kTileScales + tile_row % 32 * 16 + tile_row / 32 * 4 + block;
    }
    if (axis == kRowwise) return element(tile_row, block * kBlock) / kBlock;
    return first_tile * kTileScales + int64_t{row * kBlocksPerRow + block} * cols * kTile +
           col * kTile + tile_row;
  }
};

// Finds this CTA's tile. An empty matrix has the same first tile as the next one, so the last match
// is the owner. A tile that no matrix owns is treated as a matrix of its own, full of zeros.
__device__ PackedTile locate(const PackedQuantization& job, bool& owned) {
  const int tile = blockIdx.x;
  const int3 matrix = job.matrices[last_where(
      job.matrix_count, [&](int index) { return job.matrices[index].x <= tile; })];
  const int64_t tiles = int64_t{matrix.y} * matrix.z;
  owned = matrix.x >= 0 && matrix.y > 0 && matrix.x <= tile && tile < matrix.x + tiles &&
          matrix.x + tiles <= job.tiles;
  if (!owned) return {tile, 1, 1, 0, 0};
  return {matrix.x, matrix.y, matrix.z, (tile - matrix.x) / matrix.z, (tile - matrix.x) % matrix.z};
}

template <DType kType>
__device__ void write_axis(Shared<kType>& shared, const PackedQuantization& job,
                           const PackedTile& packed, Axis axis) {
  shared.tile.for_each_fragment(axis, [&](int tile_row, int fragment, const Fragment& values) {
    const Scale scale = power_of_two_scale(block_amax(values, kBlock), job.element, DType::kE8M0);
    if (fragment % 2 == 0)
      job.scales[axis][packed.scale(axis, job.swizzle, tile_row, fragment / 2)] = scale.bits;
    uint4 codes;
    with_fp8_format(job.element,
                    [&](auto element) { codes = encode_as<element.value>(values, scale.inverse); });
    if (axis == kRowwise) {
      *reinterpret_cast<uint4*>(job.data[axis] +
                                packed.element(tile_row, fragment * kFragmentSize)) = codes;
      return;
    }
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      auto* bytes = reinterpret_cast<uint8_t*>(
          &shared.codes[fragment * kFragmentSize + i][tile_row / 16 ^ fragment]);
      bytes[tile_row % 16] = words[i / 4] >> 8 * (i % 4);
    }
  });
  if (axis == kRowwise) return;
  __syncthreads();
  const int fragment = threadIdx.x % kFragmentsPerRow;
  for (int row = threadIdx.x / kFragmentsPerRow; row < kTile; row += kRowsAtOnce) {
    *reinterpret_cast<uint4*>(job.data[axis] + packed.element(row, fragment * kFragmentSize)) =
        shared.codes[row][fragment ^ row / kFragmentSize];
  }
}

extern __shared__ uint4 shared_memory[];

template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads, 3)
    quantize_packed(const __grid_constant__ PackedQuantization job) {
  auto& shared = *reinterpret_cast<Shared<kType>*>(shared_memory);
  bool owned;
  const PackedTile packed = locate(job, owned);
  const int64_t offset = bytes_of(kType, packed.first_tile * kTileElements);
  Source source = job.source;
  source.x = static_cast<const uint8_t*>(source.x) + offset;
  if (source.dy) source.dy = static_cast<const uint8_t*>(source.dy) + offset;
  source.x_pitch = source.dy_pitch = packed.cols * kTile;
  float unused_sums[8];
  fill<kType, false>(shared.tile, source,
                     {packed.row * kTile, owned ? kTile : 0, packed.col * kTile, kTile}, false,
                     unused_sums);
  __syncthreads();
#pragma unroll 1
  for (int axis = kRowwise; axis <= kColumnwise; ++axis) {
    if (job.data[axis]) write_axis(shared, job, packed, Axis(axis));
  }
}

}  // namespace

void launch_quantize_packed(const PackedQuantization& job, cudaStream_t stream) {
  with_plain_format(job.source.dtype, [&](auto type) {
    launch<quantize_packed<type.value>>(job.tiles, kQuantizeThreads, sizeof(Shared<type.value>),
                                        stream, job);
  });
}

}  // namespace sgmm

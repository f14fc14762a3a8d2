// MXFP8 for packed members that differ in both dimensions, one CTA to a tile.
#include "common/launch.h"
#include "quantize/fusions.cuh"
#include "quantize/pieces.cuh"

namespace sgmm {
namespace {

constexpr int kBlock = 32, kBlocksPerRow = kTile / kBlock;
constexpr int kTileElements = kTile * kTile, kTileScales = kTileElements / kBlock;

template <DType kType>
struct Shared {
  SharedTile<kType> tile;
  uint4 codes[kTile][kPiecesPerRow];  // columnwise elements, on their way back to row-major order
};

// A tile within its member, in units of tiles.
struct Spot {
  int64_t first_tile;
  int rows, cols;
  int row, col;

  __device__ int64_t element(int tile_row, int position) const {
    return first_tile * kTileElements + int64_t{row * kTile + tile_row} * cols * kTile +
           col * kTile + position;
  }

  // The index of the scale of `block` in `tile_row` of this tile.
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

// Empty members share their successor's first tile, so the last match is the owner. A tile that no
// member owns counts as a member of its own, with no rows to read.
__device__ Spot locate(const PackedQuantization& job, bool& owned) {
  const int tile = blockIdx.x;
  const int3 member = job.members[last_where(
      job.member_count, [&](int index) { return job.members[index].x <= tile; })];
  const int64_t tiles = int64_t{member.y} * member.z;
  owned = member.x >= 0 && member.y > 0 && member.x <= tile && tile < member.x + tiles &&
          member.x + tiles <= job.tiles;
  if (!owned) return {tile, 1, 1, 0, 0};
  return {member.x, member.y, member.z, (tile - member.x) / member.z, (tile - member.x) % member.z};
}

template <DType kType>
__device__ void write_axis(Shared<kType>& shared, const PackedQuantization& job, const Spot& spot,
                           Axis axis) {
  shared.tile.for_each_piece(axis, [&](int tile_row, int piece, const Piece& values) {
    const Scale scale = power_of_two_scale(block_amax(values, kBlock), job.element, DType::kE8M0);
    if (piece % 2 == 0)
      job.scales[axis][spot.scale(axis, job.swizzle, tile_row, piece / 2)] = scale.bits;
    uint4 codes;
    with_fp8_format(job.element,
                    [&](auto element) { codes = encode_as<element.value>(values, scale.inverse); });
    if (axis == kRowwise) {
      *reinterpret_cast<uint4*>(job.data[axis] + spot.element(tile_row, piece * kPiece)) = codes;
      return;
    }
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      auto* bytes =
          reinterpret_cast<uint8_t*>(&shared.codes[piece * kPiece + i][tile_row / 16 ^ piece]);
      bytes[tile_row % 16] = words[i / 4] >> 8 * (i % 4);
    }
  });
  if (axis == kRowwise) return;
  __syncthreads();
  const int piece = threadIdx.x % kPiecesPerRow;
  for (int row = threadIdx.x / kPiecesPerRow; row < kTile; row += kRowsAtOnce) {
    *reinterpret_cast<uint4*>(job.data[axis] + spot.element(row, piece * kPiece)) =
        shared.codes[row][piece ^ row / kPiece];
  }
}

extern __shared__ uint4 shared_memory[];

template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads, 3)
    quantize_packed(const __grid_constant__ PackedQuantization job) {
  auto& shared = *reinterpret_cast<Shared<kType>*>(shared_memory);
  bool owned;
  const Spot spot = locate(job, owned);
  const int64_t offset = bytes_of(kType, spot.first_tile * kTileElements);
  Source source = job.source;
  source.x = static_cast<const uint8_t*>(source.x) + offset;
  if (source.dy) source.dy = static_cast<const uint8_t*>(source.dy) + offset;
  source.x_pitch = source.dy_pitch = spot.cols * kTile;
  float unused_sums[8];
  fill<kType, false>(shared.tile, source,
                     {spot.row * kTile, owned ? kTile : 0, spot.col * kTile, kTile}, false,
                     unused_sums);
  __syncthreads();
#pragma unroll 1
  for (int axis = kRowwise; axis <= kColumnwise; ++axis) {
    if (job.data[axis]) write_axis(shared, job, spot, Axis(axis));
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

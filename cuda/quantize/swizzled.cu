// The writing pass of grouped.cu for Blackwell's GEMMs, in the layout of common/swizzle.h. A tile
// of 128 x 128 elements has one atom of scales along each axis, or two in NVFP4. The CTA collects
// them in shared memory, and stores them whole.
#include "gemm/sm100/sm100.h"
#include "quantize/dbias.cuh"
#include "quantize/encode.cuh"
#include "quantize/fusions.cuh"
#include "quantize/schedule.cuh"

namespace sgmm {
namespace {

using enum DType;

struct Shared {
  SharedTile<kBF16> tile;
  TileSums sums;
  alignas(16) uint8_t atoms[2][2 * kAtomBytes];  // for each axis
};

// Where a tile goes in one output, whose rows run along the quantized axis.
struct Corner {
  uint64_t row;
  int rows;
  int k, length;
  int atom_row;
};

__device__ Corner corner_of(const Window& window, int tile, Axis axis) {
  if (axis == kRowwise) return {uint64_t(window.row), window.rows, window.col, window.cols, tile};
  return {uint64_t(window.col), window.cols, tile * kTile, kTile, window.col / kAtomRows};
}

// Gives the bits of `encode_as<kE2M1>` for eight values, in fewer instructions. As a function of
// the magnitude m, the code is min(2m, m + 2, m / 2 + 4, 7) rounded to an integer. Adding 2^23 does
// that rounding, and leaves the code in the last bits.
__device__ uint32_t encode_e2m1(const float* values, float inverse) {
  constexpr float kRounder = 0x1p23f;
  constexpr uint32_t kRounderBits = 0x4b000000u;
  uint32_t word = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    const float value = __fmul_rn(values[i], inverse), m = fabsf(value);
    const uint32_t code =
        __vimin3_u32(__float_as_uint(fmaf(m, 2.f, kRounder)), __float_as_uint(m + (kRounder + 2.f)),
                     __float_as_uint(fmaf(m, .5f, kRounder + 4.f)));
    const uint32_t with_sign = __funnelshift_l(__float_as_uint(value), word, 1);
    word = with_sign * 8 + min(code, kRounderBits + 7);
  }
  return word - kRounderBits * 0x11111111u;
}

// Quantizes fragments of one output, in blocks of `kBlock`. Eight neighbouring lanes share a row.
template <DType kElement, int kBlock>
struct Writer {
  // A block of 128 is stored as four of 32, with equal scales.
  static constexpr int kStoredBlock = std::min(kBlock, 32), kLanes = kBlock / kFragmentSize;
  const Output& output;
  Corner corner;
  uint8_t* atoms;
  Scale group_scale;  // only in NVFP4

  __device__ void write(unsigned row, const Fragment& values, float amax) const {
    const Scale scale = kBlock == 16
                            ? two_level_scale(amax, group_scale)
                            : power_of_two_scale(amax, kElement, kBlock == kTile ? kF32 : kE8M0);
    const unsigned offset = threadIdx.x % kFragmentsPerRow * kFragmentSize,
                   block = offset / kStoredBlock;
    if (offset % kStoredBlock == 0) {
      atoms[block / kAtomBlocks * kAtomBytes + offset_in_atom(row, block % kAtomBlocks)] =
          kBlock == kTile ? scale.bits >> 23 : scale.bits;
    }
    if (row >= corner.rows || offset >= corner.length) return;
    const uint64_t fragment =
        ((corner.row + row) * output.pitch + corner.k + offset) / kFragmentSize;
    if constexpr (kElement == kE2M1) {
      static_cast<uint2*>(output.data)[fragment] = {encode_e2m1(values, scale.inverse),
                                                    encode_e2m1(values + 8, scale.inverse)};
    } else {
      static_cast<uint4*>(output.data)[fragment] = encode_as<kElement>(values, scale.inverse);
    }
  }

  __device__ void write_rows(const SharedTile<kBF16>& tile) const {
    const unsigned col = threadIdx.x % kFragmentsPerRow * kFragmentSize;
#pragma unroll 2
    for (int first = 0; first < kTile; first += kRowsAtOnce) {
      const unsigned row = first + threadIdx.x / kFragmentsPerRow;
      const Vec8<kBF16> halves[] = {tile.get(row, col), tile.get(row, col + 8)};
      Vec2<kBF16> largest = halves[0].pair_at(0);
      Fragment values;
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i) {
        values[i] = halves[i / 8][i % 8];
        if (i > 0 && i % 2 == 0)
          largest = largest.larger_magnitudes(halves[i / 8].pair_at(i % 8 / 2));
      }
      write(row, values, largest_in_lanes<kLanes>(largest).amax());
    }
  }

  // Each thread takes 16 rows of 4 columns, and finds the amax of two columns at a time.
  __device__ void write_columns(const SharedTile<kBF16>& tile) const {
    const unsigned row = threadIdx.x % kFragmentsPerRow * kFragmentSize;
    const unsigned col = threadIdx.x / kFragmentsPerRow * 4;
    Vec2<kBF16> pairs[2][kFragmentSize];
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) tile.get_four(row + i, col, pairs[0][i], pairs[1][i]);
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      Vec2<kBF16> largest = pairs[pair][0];
#pragma unroll
      for (int i = 1; i < kFragmentSize; ++i) largest = largest.larger_magnitudes(pairs[pair][i]);
      largest = largest_in_lanes<kLanes>(largest);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Fragment values;
#pragma unroll
        for (int i = 0; i < kFragmentSize; ++i) values[i] = pairs[pair][i][half];
        write(col + 2 * pair + half, values, fabsf(largest[half]));
      }
    }
  }
};

__device__ void write(Shared& shared, Axis axis, const Output& output, const Corner& corner,
                      int group) {
  uint8_t* const atoms = shared.atoms[axis];
  const auto write_fp8 = [&](auto writer) {
    axis == kRowwise ? writer.write_rows(shared.tile) : writer.write_columns(shared.tile);
  };
  if (axis == kRowwise && output.rule == Rule::kTwoLevel) {
    const Scale group_scale = two_level_group_scale(output.group_scale[group]);
    Writer<kE2M1, 16>{output, corner, atoms, group_scale}.write_rows(shared.tile);
  } else if (axis == kRowwise && output.element == kE2M1) {
    Writer<kE2M1, 32>{output, corner, atoms}.write_rows(shared.tile);
  } else if (output.block == kTile) {
    write_fp8(Writer<kE4M3, kTile>{output, corner, atoms});
  } else {
    write_fp8(Writer<kE4M3, 32>{output, corner, atoms});
  }
}

__device__ void store_atoms(const uint8_t* atoms, const Output& output, const Corner& corner) {
  const int block = min(output.block, 32);
  if (threadIdx.x >= atoms_along(corner.length, block) * kAtomBytes / 16) return;
  const int64_t atom =
      int64_t{corner.atom_row} * atoms_along(output.pitch, block) + atoms_along(corner.k, block);
  static_cast<uint4*>(output.scales)[atom * kAtomBytes / 16 + threadIdx.x] =
      reinterpret_cast<const uint4*>(atoms)[threadIdx.x];
}

template <bool kGathering>
__global__ void __launch_bounds__(kQuantizeThreads, 4)
    quantize_swizzled(const __grid_constant__ Quantization job) {
  __shared__ Shared shared;
  const Span tiles = live_tiles(job.bounds);
  const unsigned strips = ceil_div(job.cols, kTile);
  for (unsigned index = blockIdx.x; index < tiles.size * strips; index += gridDim.x) {
    const int tile = tiles.start + index / strips, col = index % strips * kTile;
    const auto [group, rows] = find_row_tile(job.bounds, tile);
    if (warp_uniform(rows.size) == 0) continue;
    const Window window{rows.start, rows.size, col, min(job.cols - col, kTile)};
    float sums[8] = {};
    if constexpr (kGathering) {
      fill_gathered(shared.tile, job.source, window, job.dbias, sums);
    } else {
      fill<kBF16, true>(shared.tile, job.source, window, job.dbias, sums);
    }
    if (job.dbias) shared.sums.collect(sums);
    __syncthreads();
#pragma unroll
    for (const Axis axis : {kRowwise, kColumnwise}) {
      const Output& output = job.outputs[axis];
      if (output.data) write(shared, axis, output, corner_of(window, tile, axis), group);
    }
    if (job.dbias) shared.sums.store(job.tile_sums + int64_t{tile} * job.cols + col, window.cols);
    __syncthreads();
#pragma unroll
    for (const Axis axis : {kRowwise, kColumnwise}) {
      const Output& output = job.outputs[axis];
      if (output.data) store_atoms(shared.atoms[axis], output, corner_of(window, tile, axis));
    }
  }
}

template <bool kGathering>
void launch_as(const Quantization& job, cudaStream_t stream) {
  const int64_t items = job.items();
  // The two halves of a gated gradient share their inputs in L2, if each CTA takes only one item.
  const int64_t ctas = job.source.activation.gated && job.source.dy ? items : capped_grid(items);
  launch<quantize_swizzled<kGathering>, sm100::kTarget, Start::kAfterPrevious>(
      ctas, kQuantizeThreads, 0, stream, job);
}

}  // namespace

void launch_swizzling(const Quantization& job, cudaStream_t stream) {
  job.source.gather.present() ? launch_as<true>(job, stream) : launch_as<false>(job, stream);
}

}  // namespace sgmm

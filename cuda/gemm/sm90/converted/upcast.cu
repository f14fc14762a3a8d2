// Bfloat16 rows times quantized weights, which the converters upcast and scale. A 16-bit wgmma
// reads either layout, so this serves the forward GEMM and also dgrad through the weights as
// stored.
//
// A scaled weight is rounded to bfloat16, which is exact for scales of 8 bits.
#include "gemm/sm90/converted/stages.cuh"
#include "gemm/sm90/direct_mainloop.cuh"
#include "gemm/sm90/gemm_cta.cuh"
#include "gemm/sm90/upcast_weights.cuh"
#include "gemm/stored_formats.h"

namespace sgmm {
namespace {

using namespace sm90;
using enum DType;

template <bool kMnMajor>
using Bf16 = Bf16Instruction<false, kMnMajor>;

// Converts eight codes to four bfloat16 pairs, in order.
template <DType kElement>
__device__ void upcast_eight(const uint32_t* words, uint32_t (&pairs)[4]) {
  if constexpr (is_fp8(kElement)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = truncate_pair(upcast_pair<kElement>(words[i / 2] >> i % 2 * 16));
    }
  } else {
    uint32_t apart[4];  // pair i has codes i and i + 4
    unpack_word<kElement>(*words, apart);
    if constexpr (kElement == kE2M1) {
#pragma unroll
      for (uint32_t& pair : apart) pair = multiply_pairs(pair, power_pair(127 + kSpreadBinades));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = __byte_perm(apart[i % 2 * 2], apart[i % 2 * 2 + 1], i < 2 ? 0x5410 : 0x7632);
    }
  }
}

// Multiplies bfloat16 pairs by a float32 scale. With `kWide` that may have more bits than bfloat16,
// and is split in two, so that each product is still rounded but once.
template <bool kWide>
__device__ void scale_pairs(uint32_t (&pairs)[4], float scale) {
  const uint32_t high = truncate_pair({scale, scale});
  const float rest = isinf(scale) ? 0.f : scale - upcast_pair<kBF16>(high).y;
  for (uint32_t& pair : pairs) {
    if constexpr (kWide) {
      const uint32_t low = multiply_pairs(pair, downcast_pair<kBF16>(rest, rest));
      pair = as_word(__hfma2(as_half2<kBF16>(pair), as_half2<kBF16>(high), as_half2<kBF16>(low)));
    } else {
      pair = multiply_pairs(pair, high);
    }
  }
}

__device__ const float kAbsentScale = 1.f;

// The scales of a thread's 64 neighbouring elements of one stored row, one step ahead. Past the
// last column or the end of K they are the last there are, and meet zeros.
template <DType kScale, bool kMnMajor>
class RowScales {
  using Bits = Unsigned<bits_of(kScale)>;
  static constexpr int kStageK = Bf16<kMnMajor>::kStageK;
  // Each load serves 32 elements. NVFP4 has blocks of 16, so it loads an aligned pair of scales.
  static constexpr int kLoads = 2, kPerLoad = kScale == kE4M3 ? 2 : 1;

 public:
  static constexpr int kCount = kLoads * kPerLoad;

  __device__ RowScales(const Gemm& gemm, int group, int col, int k) : k_(k), last_k_(gemm.b.k - 1) {
    const BlockScales& scales = gemm.b.scales;
    const auto block_of = [&](int col) {
      return min(col, gemm.b.rows - 1) >> (__ffs(scales.block_rows) - 1);
    };
    const Bits* matrix =
        static_cast<const Bits*>(scales.values) + int64_t{group} * scales.rows * scales.cols;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      first_[i] = !scales.present() ? reinterpret_cast<const Bits*>(&kAbsentScale)
                  : kMnMajor        ? matrix + block_of(col + i * kStageK / kLoads)
                                    : matrix + int64_t{block_of(col)} * scales.cols;
    }
    shift_ = scales.present() ? __ffs(scales.block_k) - 1 : 31;
    stride_ = kMnMajor ? scales.rows : 1;
    first_k_scale_ = gemm.k_scale.values ? gemm.k_scale.at(group, 0) : &kAbsentScale;
    k_scale_stride_ = gemm.k_scale.row_stride;
    load();
  }

  // Gives the step's scales, and starts to load the next step's.
  __device__ void take(float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kPerLoad == 2) {
        const float2 pair = upcast_pair<kScale>(bits_[i / 2]);
        values[i] = i % 2 ? pair.y : pair.x;
      } else {
        values[i] = number_from_bits<kScale>(bits_[i]);
      }
      if constexpr (kMnMajor) values[i] *= __uint_as_float(k_scale_);
    }
    fence_operands(values);
    k_ += kStageK;
    load();
  }

 private:
  __device__ void load() {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Bits* scale = at(i, k_ + (kMnMajor ? 0 : i * kStageK / kLoads));
      // Past the edge, `at` gives the last scale, which is the second of its pair.
      bits_[i] = load_scale<kPerLoad * bits_of(kScale)>(scale - uintptr_t(scale) % kPerLoad);
    }
    if constexpr (kMnMajor) {
      k_scale_ = load_scale<32>(first_k_scale_ + unsigned(min(k_, last_k_) * k_scale_stride_));
      // Each step has other rows of scales, so nothing else brings them into L2.
      asm volatile("prefetch.global.L2 [%0];" ::"l"(at(0, k_ + 4 * kStageK)));
    }
  }

  __device__ const Bits* at(int i, int k) const {
    return first_[i] + uint64_t{unsigned(min(k, last_k_)) >> shift_} * stride_;
  }

  const Bits* first_[kLoads];
  const float* first_k_scale_;
  int k_, last_k_;
  unsigned shift_, stride_, k_scale_stride_;
  uint32_t bits_[kLoads], k_scale_;
};

template <bool kMnMajor>
class UpcastStages : public ConvertedStages<Bf16<kMnMajor>, Scaling::kNone> {
  using Base = ConvertedStages<Bf16<kMnMajor>, Scaling::kNone>;

 public:
  using typename Base::Buffers, typename Base::State;
  static constexpr int kConverterRegisters = 112;

  // Loads the weights. The converters read their scales themselves.
  __device__ void load_scales(Buffers* buffers, const Params& params, const Tile tile,
                              State& state) {
#pragma unroll 1
    for (int k = 0; k < tile.k; k += Base::kStageK, state.advance()) {
      this->pipeline_.wait_empty(state);
      if (elect_one())
        Base::load_weights(buffers[state.stage], params, tile.group, tile.col, k, state.stage);
    }
    Base::skip_low_rank(params.gemm, state);
  }

  __device__ void convert(Buffers* buffers, const Gemm& gemm, const Tile& tile, State& state) {
    const DType scale_type = gemm.b.scales.present() ? gemm.b.scales.dtype : kF32;
    with_format<kE4M3, kE5M2, kE2M1, kS4>(gemm.b.dtype, [&](auto element) {
      with_format<kF32, kBF16, kF16, kE8M0, kE4M3>(scale_type, [&](auto scale) {
        constexpr DType kElement = decltype(element)::value;
        if constexpr (converts_to_bfloat16(kElement, scale.value, kMnMajor)) {
          upcast<kElement, scale.value>(buffers, gemm, tile, state);
        }
      });
    });
    Base::pass_low_rank(gemm, state);
  }

 private:
  // Each thread converts one row: a column's 64 of K, or if MN-major, 64 columns at one k.
  template <DType kElement, DType kScale>
  __device__ void upcast(Buffers* buffers, const Gemm& gemm, const Tile& tile, State& state) {
    using Scales = RowScales<kScale, kMnMajor>;
    constexpr int kVectors = bytes_of(kElement, Base::kStageK) / 16, kChunks = kBoxWidthBytes / 16;
    const int lane = lane_index(), warp = warp_uniform(threadIdx.x / 32 % Base::kConverters);
    const int row = 32 * warp + lane;
    const bool has_wide_scales =
        kScale == kF32 || kScale == kF16 || (kMnMajor && gemm.k_scale.values);
    Scales next(gemm, tile.group, tile.col + (kMnMajor ? row & kSlabRows : row),
                kMnMajor ? row % kSlabRows : 0);
#pragma unroll 1
    for (int steps = Base::steps_of(tile); steps > 0; --steps, state.advance()) {
      uint8_t* quarter = Base::quarter_of(buffers[state.stage], warp);
      float scales[Scales::kCount];
      uint4 codes[kVectors];
      next.take(scales);
      this->arrived_[state.stage].wait(state.phase);
      // A swizzle flips a chunk's index by which 128 bytes its row lies in.
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        codes[i] = reinterpret_cast<const uint4*>(
            quarter)[lane * kVectors + (i ^ lane * kVectors / 8 % kVectors)];
      }
      __syncwarp();
      const auto write = [&](auto is_wide) {
#pragma unroll
        for (int i = 0; i < kChunks; ++i) {
          uint32_t pairs[4];
          upcast_eight<kElement>(reinterpret_cast<const uint32_t*>(codes) + i * kVectors / 2,
                                 pairs);
          scale_pairs<is_wide.value>(pairs, scales[i * Scales::kCount / kChunks]);
          reinterpret_cast<uint4*>(quarter)[lane * kChunks + (i ^ lane % 8)] = {pairs[0], pairs[1],
                                                                                pairs[2], pairs[3]};
        }
      };
      has_wide_scales ? write(std::true_type()) : write(std::false_type());
      this->converted_[state.stage].arrive();
    }
  }
};

}  // namespace

void launch_hopper_upcast_prefill(const Gemm& gemm, cudaStream_t stream) {
  GemmCta<DirectMainloop<UpcastStages<false>>>::launch(gemm, stream);
}

void launch_hopper_transposed(const Gemm& gemm, cudaStream_t stream) {
  GemmCta<DirectMainloop<UpcastStages<true>>>::launch(gemm, stream);
}

}  // namespace sgmm

// A GEMV's CTA, which computes some columns of one row of the result.
//
// Such a row is made of parts, each the product of a vector and one expert's matrix. In the up
// projection these are gate and up, and in the down projection the choices of a token. For each
// part the CTA has a strip (item.cuh) for every eight of its columns. Its warps take the strips'
// steps in turn, so that together they read consecutive bytes. Each step's sums are kept apart and
// added in order at the end, so the result does not depend on how the columns are shared out.
#pragma once

#include "common/activations.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm90/gemv/item.cuh"
#include "pipeline/pdl.cuh"

namespace sgmm::sm90::gemv {

constexpr int kWarps = 16, kThreads = 32 * kWarps, kSlots = 2;
constexpr int kMostStrips = kThreads / kStripRows;
// The vectors and the items' sums share a buffer of this many segments.
constexpr int kBufferSegments = 249;

using ItemSums = float[kStripRows];
// Beside the longest FP8 vector there must be room for the sums of one strip of gate and of up.
static_assert((kBufferSegments - kMostVectorElements / 64) * sizeof(Segment) >=
              2 * (kMostVectorElements / kStepBytes) * sizeof(ItemSums));

// Gate's or up's weights, or the down projection's.
struct Matrix {
  const uint8_t *elements, *scales;
  GroupVector group_scale;
  const void* bias;
  DType bias_dtype;
  int first_row;
};

// The kernel's argument. It is compact, since each cache line of it delays the first loads.
struct Gemv {
  const int* ids;
  const uint16_t* vectors;
  bool combines;  // whether this is the down projection
  unsigned out_rows, out_cols, parts, per_token, experts, k;
  unsigned steps, steps_inverse;     // 2^20 / steps, rounded up
  unsigned segments;                 // of all the vectors that a CTA multiplies
  unsigned weight_rows, scale_rows;  // of each expert
  Pitches pitches;
  Matrix matrices[2];
  int token_block;
  DType vector_dtype, product_dtype, out_dtype, router_weights_dtype;
  Activation activation;
  const void* router_weights;
  void* out;
};

struct Shared {
  Slot slots[kSlots][kWarps];
  Segment segments[kBufferSegments];
  Strip strips[kMostStrips];
  int first_segments[kMostStrips];  // of the vector that each strip multiplies
  // For each row of each strip. The finished product later replaces the group scale.
  float group_scales[kThreads];
  uint32_t bias_words[kThreads];
  float router_weights[kMostVectors];
};
static_assert(sizeof(Shared) <= 113 * 1024, "the CTAs of both projections must fit on one SM");

template <class Format>
class Cta {
 public:
  // CTAs take the result's rows in turn, and those of a row share its columns evenly.
  __device__ Cta(const Gemv& job, Shared& shared) : job_(job), shared_(shared) {
    out_row_ = blockIdx.x % job.out_rows;
    const unsigned rank = blockIdx.x / job.out_rows;
    const unsigned peers = ceil_div(gridDim.x - out_row_, job.out_rows);
    const unsigned strips = job.out_cols / kStripRows, each = strips / peers;
    const unsigned longer = strips - each * peers;
    first_col_ = (rank * each + min(rank, longer)) * kStripRows;
    cols_ = (each + (rank < longer)) * kStripRows;
    items_ = job.parts * cols_ / kStripRows * job.steps;
  }

  // The up projection lets the down projection start only after its own `pdl_wait`. So the down
  // projection may read ids and weights at once, and waits only for the hidden rows.
  __device__ void run() {
    if (cols_ == 0) return;
    const unsigned part = threadIdx.x / cols_;
    job_.combines ? pdl_launch_dependents() : pdl_wait();
    const unsigned expert = part < job_.parts ? job_.ids[choice_of(part)] : -1;
    if (!job_.combines) fetch_vectors();
    if (part < job_.parts) describe_row(part, expert);
    cp_async_commit();
    __syncthreads();

    const int warp = warp_uniform(threadIdx.x / 32);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) fetch_item(warp + slot * kWarps, slot);
    if (job_.combines) {
      take(warp);
      pdl_wait();
      fetch_vectors();
      cp_async_wait_all();
    } else {
      cp_async_wait<kSlots>();
    }
    convert_vectors();
    __syncthreads();
    if (!job_.combines) {
      // Any sooner, and the down projection's loads would delay the first ones here.
      take(warp);
      pdl_launch_dependents();
    }
    multiply_items(warp);
    cp_async_wait_all();
    __syncthreads();
    if (threadIdx.x < job_.parts * cols_) finish_product();
    __syncthreads();
    if (threadIdx.x < cols_) store_column();
  }

 private:
  __device__ unsigned choice_of(unsigned part) const {
    return job_.combines ? out_row_ * job_.per_token + part : out_row_;
  }

  __device__ unsigned strip_of(unsigned item) const { return item * job_.steps_inverse >> 20; }

  __device__ bool has_expert(unsigned part) const {
    return shared_.strips[part * cols_ / kStripRows].elements;
  }

  __device__ ItemSums* sums() const {
    return reinterpret_cast<ItemSums*>(shared_.segments + job_.segments);
  }

  // Thread i looks after row i % 8 of strip i / 8. It starts to load that row's group scale and
  // bias. The strip's first thread also notes where the strip lies.
  __device__ void describe_row(unsigned part, unsigned expert) {
    const Matrix& matrix = job_.matrices[part % 2];
    const Pitches& pitches = job_.pitches;
    const unsigned col = threadIdx.x - part * cols_, row = matrix.first_row + first_col_ + col;
    const uint64_t expert_row = uint64_t{expert} * job_.weight_rows + row;
    const bool exists = expert < job_.experts;
    if (col % kStripRows == 0) {
      const uint64_t scale_row =
          uint64_t{expert} * job_.scale_rows + (row >> pitches.block_rows_log2);
      const Strip strip{matrix.elements + expert_row * pitches.elements,
                        matrix.scales + scale_row * pitches.scales};
      shared_.strips[threadIdx.x / kStripRows] = exists ? strip : Strip{};
      shared_.first_segments[threadIdx.x / kStripRows] =
          job_.combines ? part * job_.steps * Item<Format>::kSegments : 0;
    }
    if (exists && matrix.group_scale.values) {
      cp_async(shared_.group_scales + threadIdx.x, matrix.group_scale.at(expert, row));
    }
    if (exists && matrix.bias) {
      const uint64_t word = expert_row >> (matrix.bias_dtype != DType::kF32);
      cp_async(shared_.bias_words + threadIdx.x, static_cast<const uint32_t*>(matrix.bias) + word);
    }
    if (job_.combines && col == 0) {
      float weight = 1.f;
      with_plain_format(job_.router_weights_dtype, [&](auto type) {
        if (job_.router_weights)
          weight = read_number<type.value>(job_.router_weights, choice_of(part));
      });
      shared_.router_weights[part] = weight;
    }
  }

  // Calls `use(i)` for this thread's eights of elements among all the vectors.
  __device__ void for_each_eight(auto use) const {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < 8 * job_.segments; i += kThreads) use(i);
  }

  __device__ void fetch_vectors() const {
    const unsigned first = job_.combines ? choice_of(0) : out_row_ / job_.per_token;
    for_each_eight([&](unsigned i) {
      const unsigned vector = strip_of(i / kEightsPerStep);
      const unsigned k = 8 * (i - vector * job_.steps * kEightsPerStep);
      // A choice without an expert has no hidden row.
      cp_async_16(&shared_.segments[i / 8].eights[i % 8],
                  job_.vectors + ((first + vector) * job_.k + k),
                  k < job_.k && (!job_.combines || has_expert(vector)));
    });
  }

  __device__ void convert_vectors() const {
    for_each_eight([&](unsigned i) {
      Segment& segment = shared_.segments[i / 8];
      const float scale = stream::convert_chunk<Format::kPacked, DType::kBF16, DType::kF16>(
          segment.eights[i % 8], job_.vector_dtype, job_.token_block);
      if (i % 8 == 0) segment.scale = scale * Format::kUnpackCorrection;
    });
  }

  __device__ void fetch_item(int item, int slot) const {
    if (item < items_) {
      const unsigned strip = strip_of(item);
      const Strip rows = shared_.strips[strip];
      Slot& target = shared_.slots[slot][threadIdx.x / 32];
      if (rows.elements) target.fetch(rows, item - strip * job_.steps, job_.pitches);
    }
    cp_async_commit();
  }

  // Moves an item into registers, and starts the loads that take its place.
  __device__ void take(unsigned item) {
    const int slot = item / kWarps % kSlots;
    cp_async_wait<kSlots - 1>();
    __syncwarp();
    item_.read(shared_.slots[slot][threadIdx.x / 32], job_.pitches);
    __syncwarp();
    fetch_item(item + kSlots * kWarps, slot);
  }

  // Multiplies this warp's items, the first of which is in registers.
  __device__ void multiply_items(int warp) {
    const unsigned lane = lane_index();
#pragma unroll 1
    for (int item = warp; item < items_; item += kWarps) {
      const unsigned strip = strip_of(item), step = item - strip * job_.steps;
      const float sum = item_.multiply(shared_.segments + shared_.first_segments[strip] +
                                       step * Item<Format>::kSegments);
      if (lane % 4 == 0) sums()[item][lane / 8 + lane % 8] = sum;
      if (item + kWarps >= items_) break;
      take(item + kWarps);
    }
  }

  // Adds up the steps of this thread's row, and rounds its product as a GEMM would store it.
  __device__ void finish_product() const {
    float sum = 0.f, bias = 0.f;
#pragma unroll 4
    for (unsigned step = 0; step < job_.steps; ++step) {
      sum += sums()[threadIdx.x / kStripRows * job_.steps + step][threadIdx.x % kStripRows];
    }
    const Matrix& matrix = job_.matrices[threadIdx.x >= cols_];
    with_plain_format(matrix.bias_dtype, [&](auto type) {
      // Of two 16-bit biases, an odd row has the second.
      const int index = type.value == DType::kF32 ? 0 : threadIdx.x % 2;
      if (matrix.bias) bias = read_number<type.value>(shared_.bias_words + threadIdx.x, index);
    });
    float& stored = shared_.group_scales[threadIdx.x];
    float product[] = {fmaf(sum, matrix.group_scale.values ? stored : 1.f, bias)};
    with_plain_format(job_.product_dtype,
                      [&](auto type) { stored = Vec1<type.value>::round(product)[0]; });
  }

  __device__ void store_column() const {
    const auto product = [&](int part) { return shared_.group_scales[part * cols_ + threadIdx.x]; };
    const Activation& activation = job_.activation;
    float value[] = {0.f};
    if (job_.combines) {
#pragma unroll 4
      for (unsigned part = 0; part < job_.parts; ++part) {
        const float weighted = fmaf(product(part), shared_.router_weights[part], value[0]);
        value[0] = has_expert(part) ? weighted : value[0];
      }
    } else if (activation.family == Activation::Family::kNone) {
      value[0] = product(0);
    } else {
      with_function(activation, [&](auto function) {
        value[0] = function(product(0)).value *
                   (activation.gated ? clip_up(function, product(1)).value : 1.f);
      });
    }
    const int64_t index = int64_t{out_row_} * job_.out_cols + first_col_ + threadIdx.x;
    with_plain_format(job_.out_dtype, [&](auto type) {
      store_result<Vec1<type.value>>(job_.out, index, value, false);
    });
  }

  static constexpr int kEightsPerStep = 8 * Item<Format>::kSegments;

  const Gemv& job_;
  Shared& shared_;
  unsigned out_row_, first_col_, cols_;
  int items_;
  Item<Format> item_;
};

}  // namespace sgmm::sm90::gemv

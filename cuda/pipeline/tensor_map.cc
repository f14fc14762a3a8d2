#include "pipeline/tensor_map.h"

#include <algorithm>

#include "common/errors.h"

namespace sgmm::sm90 {
namespace {

// Found at run time, so that the module loads where there is no driver.
auto* find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault),
             "finding cuTensorMapEncodeTiled");
  if (!function) throw std::runtime_error("the driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(cuTensorMapEncodeTiled)*>(function);
}

}  // namespace

CUtensorMap make_tensor_map(const void* data, DType dtype, std::array<int64_t, 3> sizes,
                            std::array<int64_t, 2> strides, int box_bytes, int box_rows,
                            CUtensorMapL2promotion l2_promotion) {
  static auto* const encode = find_encoder();
  const int element_bytes = std::max(bits_of(dtype) / 8, 1);
  const cuuint64_t dims[] = {cuuint64_t(bytes_of(dtype, sizes[0]) / element_bytes),
                             cuuint64_t(sizes[1]), cuuint64_t(sizes[2])};
  const cuuint64_t pitches[] = {cuuint64_t(bytes_of(dtype, strides[0])),
                                cuuint64_t(bytes_of(dtype, strides[1]))};
  const cuuint32_t box[] = {cuuint32_t(box_bytes / element_bytes), cuuint32_t(box_rows), 1};
  const cuuint32_t dense[] = {1, 1, 1};
  const CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                        : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMap map;
  const CUresult status = encode(&map, type, 3, const_cast<void*>(data), dims, pitches, box, dense,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                 : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                   : CU_TENSOR_MAP_SWIZZLE_32B,
                                 l2_promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with code " + std::to_string(status));
  }
  return map;
}

}  // namespace sgmm::sm90

#include "client/checkpoint/dialects.h"

#include <algorithm>

#include "client/checkpoint/names.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

// Signed, as compressed-tensors has codes that are not packed.
absl::StatusOr<Tensor> CodesInBytes(const Quantized& matrix) {
  ABSL_ASSIGN_OR_RETURN(Tensor bytes, Tensor::Zeros(DType::kInt8, {matrix.n, matrix.k}));
  const bool has_nibbles = CodeBits(matrix.scheme.preset) == 4;
  for (int64_t n = 0; n < matrix.n; ++n) {
    const uint8_t* from = matrix.codes.data<uint8_t>() + n * matrix.codes.dim(1);
    int8_t* to = bytes.mutable_data<int8_t>() + n * matrix.k;
    for (int64_t k = 0; k < matrix.k; ++k) {
      to[k] = static_cast<int8_t>(has_nibbles ? LoadNibble(from, k) - 8 : from[k] - 128);
    }
  }
  return bytes;
}

}  // namespace

Dialect DialectOf(const std::string& layout, std::optional<Loader> loader,
                  const Architecture& architecture) {
  return {.layout = layout,
          .has_transformers_scale_names = UsesTransformersScaleNames(layout, loader),
          .joins_expert_names = layout == "compressed_tensors" && loader == Loader::kVllm &&
                                architecture.Has("mxfp4_stacks")};
}

absl::StatusOr<Packed> PackLayer(const std::string& layer, const Quantized& matrix,
                                 const Dialect& dialect) {
  ABSL_ASSIGN_OR_RETURN(Packed packed, Pack(matrix, dialect.layout));
  const bool joins = dialect.joins_expert_names && !ExpertsOf(layer).empty();
  if (joins || dialect.in_bytes) packed.tensors.erase("weight_shape");
  if (dialect.in_bytes) {
    packed.tensors.erase("weight_packed");
    ABSL_ASSIGN_OR_RETURN(packed.tensors["weight"], CodesInBytes(matrix));
  }
  TensorMap named;
  for (const auto& [own, tensor] : packed.tensors) {
    std::string_view part = own;
    if (dialect.has_transformers_scale_names && matrix.scheme.group_size == kPerTensor) {
      if (part == "weight_scale") part = "weight_scale_inv";
      if (part == "input_scale") part = "activation_scale";
    }
    named[joins ? absl::StrCat(layer, "_", part) : TensorName(layer, part)] = tensor;
  }
  packed.tensors = std::move(named);
  return packed;
}

absl::Status PackBytes(int bits, TensorMap& tensors) {
  const Tensor bytes = tensors.extract("weight").mapped();
  if (bytes.rank() != 2) return InvalidArgument("its weight is ", bytes.Describe(), ", no matrix");
  if (const auto zeros = tensors.extract("weight_zero_point")) {
    if (std::ranges::count(zeros.mapped().bytes(), std::byte{0}) != zeros.mapped().size_bytes()) {
      return InvalidArgument("it has zero points, which quantd reads only beside packed codes");
    }
  }
  const int64_t width = bytes.dim(1);
  const int64_t fields = 32 / bits;
  ABSL_ASSIGN_OR_RETURN(Tensor words,
                        Tensor::Zeros(DType::kInt32, {bytes.dim(0), CeilDiv(width, fields)}));
  for (int64_t n = 0; n < bytes.dim(0); ++n) {
    const int8_t* from = bytes.data<int8_t>() + n * width;
    uint32_t* to = words.mutable_data<uint32_t>() + n * words.dim(1);
    for (int64_t k = 0; k < width; ++k) {
      const auto code = static_cast<uint32_t>(from[k] + (1 << (bits - 1)));
      if (code >> bits != 0) {
        return InvalidArgument("its weight holds ", from[k], ", but the config says ", bits,
                               " bits");
      }
      to[k * bits / 32] |= code << (k * bits % 32);
    }
  }
  tensors["weight_packed"] = words;
  return absl::OkStatus();
}

}  // namespace quantd::checkpoint

#pragma once

#include <cstdint>
#include <optional>

#include "formats/decode.h"
#include "formats/scheme.h"
#include "formats/tensor.h"

namespace quantd {

// A quantized [n, k] matrix in the plain form, which is what travels on the wire. The fields are
// those of quantd.v1.Quantized, where their types and shapes are given; decode.h has their meaning.
// With experts it is that many such matrices, and every tensor has a leading axis for them; View is
// then only for what ExpertOf in experts.h returns. Copies share their tensors. Whatever takes one
// expects it to have passed Validate.
struct Quantized {
  Scheme scheme;
  int64_t n = 0;
  int64_t k = 0;
  Tensor codes;
  std::optional<Tensor> scales;
  std::optional<Tensor> zeros;
  std::optional<Tensor> offsets;
  std::optional<Tensor> g_idx;
  std::optional<Tensor> channel_scales;
  std::optional<Tensor> kept_positions;
  std::optional<Tensor> block_row_starts;
  std::optional<Tensor> block_columns;
  std::optional<TensorScale> tensor_scale;
  std::optional<TensorScale> input_scale;
  int64_t experts = 0;  // 0 for a matrix without that axis.
  std::optional<Tensor> expert_scales;

  // The type of `scales`; for w16a16 that of the codes.
  DType float_type() const;
  // The type that holds its weights: float_type(), or a wide one for NVFP4 and MXFP4.
  DType weight_type() const;
  int64_t size_bytes() const;

  // Valid as long as the tensors are.
  QuantizedView View() const {
    return View([](const Tensor& tensor) { return tensor.data(); });
  }

  // A view whose pointers come from place(tensor), which may put the tensors on a device.
  template <typename Place>
  QuantizedView View(const Place& place) const {
    const auto at = [&](const std::optional<Tensor>& tensor) -> const void* {
      return tensor ? place(*tensor) : nullptr;
    };
    return {.scheme = scheme,
            .n = n,
            .k = k,
            .float_type = float_type(),
            .tensor_scale = tensor_scale.value_or(TensorScale{}),
            .codes = place(codes),
            .scales = at(scales),
            .zeros = static_cast<const uint8_t*>(at(zeros)),
            .offsets = static_cast<const uint16_t*>(at(offsets)),
            .g_idx = static_cast<const int32_t*>(at(g_idx)),
            .channel_scales = static_cast<const float*>(at(channel_scales)),
            .kept_positions = static_cast<const uint8_t*>(at(kept_positions)),
            .block_row_starts = static_cast<const int64_t*>(at(block_row_starts)),
            .block_columns = static_cast<const int64_t*>(at(block_columns)),
            .scale_row_shift = ScaleRowShift(scheme)};
  }
};

// The type and shape of a dense or 2:4 matrix's `codes`. `float_type` matters only for w16a16.
DType CodesType(Preset preset, DType float_type);
Shape CodesShape(const Scheme& scheme, int64_t n, int64_t k);
// That of `scales`, `zeros` and `offsets`.
Shape ScalesShape(const Scheme& scheme, int64_t n, int64_t k);

// The optional tensors with their names on the wire, for code that treats them all alike.
struct QuantizedField {
  const char* name;
  std::optional<Tensor> Quantized::* member;
};
inline constexpr QuantizedField kOptionalTensors[] = {
    {"scales", &Quantized::scales},
    {"zeros", &Quantized::zeros},
    {"offsets", &Quantized::offsets},
    {"g_idx", &Quantized::g_idx},
    {"channel_scales", &Quantized::channel_scales},
    {"kept_positions", &Quantized::kept_positions},
    {"block_row_starts", &Quantized::block_row_starts},
    {"block_columns", &Quantized::block_columns},
    {"expert_scales", &Quantized::expert_scales},
};

}  // namespace quantd

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/cuda/chain.h"
#include "ops/chain_call.h"

namespace quantd::cuda {

// Where a call's tensors lie in a block of inputs and a block of outputs. x and y come first.
struct Packing {
  explicit Packing(const ChainCall& call)
      : x_row_bytes(call.x.dim(1) * SizeOf(call.x.dtype())),
        y_row_bytes(call.y_shape.back() * SizeOf(call.params.out_dtype)),
        indices_offset(RoundUp(call.m() * y_row_bytes, kBlockAlignment)),
        input_bytes(RoundUp(call.m() * x_row_bytes, kBlockAlignment)),
        output_bytes(
            indices_offset +
            RoundUp(call.m() * call.params.top_k * int64_t{sizeof(int64_t)}, kBlockAlignment)),
        products(call.products.size()) {
    for (size_t index = 0; index < products; ++index) {
      if (const std::optional<Tensor>& bias = call.products[index].bias) {
        biases.push_back({index, input_bytes, bias->bytes()});
        input_bytes += RoundUp(bias->size_bytes(), kBlockAlignment);
      }
    }
  }

  // x and y are those of the rows from `row`.
  ChainPointers PointersIn(const std::byte* inputs, std::byte* outputs, int64_t row = 0) const {
    ChainPointers pointers{.x = inputs + row * x_row_bytes,
                           .biases = absl::InlinedVector<const float*, 1>(products),
                           .y = outputs + row * y_row_bytes,
                           .indices = reinterpret_cast<int64_t*>(outputs + indices_offset)};
    for (const Bias& bias : biases) {
      pointers.biases[bias.product] = reinterpret_cast<const float*>(inputs + bias.offset);
    }
    return pointers;
  }

  struct Bias {
    size_t product;
    int64_t offset;
    std::span<const std::byte> bytes;
  };

  int64_t x_row_bytes;
  int64_t y_row_bytes;
  int64_t indices_offset;
  int64_t input_bytes;
  int64_t output_bytes;
  size_t products;
  std::vector<Bias> biases;
};

}  // namespace quantd::cuda

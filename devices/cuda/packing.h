#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/cuda/chain.h"
#include "ops/chain_call.h"

namespace quantd::cuda {

// Where a call's tensors lie in a block of inputs and a block of outputs. x and y come first,
// and the mask last.
class Packing {
 public:
  // An input other than x, or a part of one.
  struct Extra {
    int64_t offset;
    std::span<const std::byte> bytes;
  };

  explicit Packing(const ChainCall& call)
      : x_row_bytes(call.x.dim(1) * SizeOf(call.x.dtype())),
        y_row_bytes(call.y_shape.back() * SizeOf(call.params.out_dtype)),
        indices_offset(RoundUp(call.m() * y_row_bytes, kBlockAlignment)),
        input_bytes(RoundUp(call.m() * x_row_bytes, kBlockAlignment)),
        output_bytes(
            indices_offset +
            RoundUp(call.m() * call.params.top_k * int64_t{sizeof(int64_t)}, kBlockAlignment)),
        routes_(call.params.routes) {
    for (const ChainProduct& product : call.products) biases_.push_back(Add(product.bias));
    has_bias = !extras.empty();
    expert_ids_ = Add(call.expert_ids);
    expert_weights_ = Add(call.expert_weights);
    bytes_before_mask = input_bytes;
    if (call.mask) AddMask(*call.mask, call.params.ranked_rows);
  }

  // For `rows` rows from `row`. A call with top-k has only one such band.
  ChainPointers PointersIn(std::byte* inputs, std::byte* outputs, int64_t row, int64_t rows) const {
    const auto at = [inputs](Offset offset) { return offset ? inputs + *offset : nullptr; };
    const auto routes_at = [&](Offset offset, DType dtype) {
      if (!offset) return Strided();
      return Strided::RowMajor(at(offset) + row * routes_ * SizeOf(dtype), dtype, rows, routes_);
    };
    ChainPointers pointers{.x = inputs + row * x_row_bytes,
                           .y = outputs + row * y_row_bytes,
                           .indices = reinterpret_cast<int64_t*>(outputs + indices_offset),
                           .expert_ids = routes_at(expert_ids_, DType::kInt32),
                           .expert_weights = routes_at(expert_weights_, DType::kFloat32),
                           .mask = reinterpret_cast<const uint8_t*>(at(mask_))};
    for (const Offset bias : biases_) {
      pointers.biases.push_back(reinterpret_cast<const float*>(at(bias)));
    }
    return pointers;
  }

  int64_t x_row_bytes;
  int64_t y_row_bytes;
  int64_t indices_offset;
  int64_t input_bytes;
  int64_t output_bytes;
  int64_t bytes_before_mask = 0;
  std::vector<Extra> extras;  // Without the mask.
  Extra mask{};               // From the first bit of it that is read to the last.
  bool has_bias = false;

 private:
  using Offset = std::optional<int64_t>;

  Offset Add(const std::optional<Tensor>& tensor) {
    if (!tensor) return std::nullopt;
    extras.push_back({input_bytes, tensor->bytes()});
    input_bytes += RoundUp(tensor->size_bytes(), kBlockAlignment);
    return extras.back().offset;
  }

  void AddMask(const Tensor& bits, std::span<const RowRange> ranked) {
    const int64_t begin = ranked.front().first / 8;
    const int64_t end = bits.size() - bits.dim(1) + CeilDiv(ranked.back().end(), 8);
    mask_ = input_bytes;
    mask = {input_bytes + begin, bits.bytes().subspan(begin, end - begin)};
    input_bytes += RoundUp(bits.size_bytes(), kBlockAlignment);
  }

  int routes_;
  absl::InlinedVector<Offset, 1> biases_;  // One for each product.
  Offset expert_ids_, expert_weights_, mask_;
};

}  // namespace quantd::cuda

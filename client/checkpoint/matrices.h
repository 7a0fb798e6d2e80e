// The weights of layers, and where they lie in the float tensors of a model.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "client/checkpoint/architecture.h"
#include "formats/safetensors.h"

namespace quantd::checkpoint {

// "gpt2" for tensors that only GPT-2 has; or else empty.
std::string GuessModelType(const SafetensorsEntries& entries);

// The [n, k] weights of a layer.
struct Matrix {
  std::string layer;
  std::string tensor;
  DType dtype = DType::kFloat32;
  int64_t n = 0;
  int64_t k = 0;
  // The tensor is [experts, stored_rows, k], or without the first axis, or with the others swapped.
  int64_t expert = 0;
  int64_t first_row = 0;
  int64_t stored_rows = 0;
  bool transposed = false;

  int64_t size_bytes() const { return n * k * SizeOf(dtype); }
};

// What one of `entries` is if it holds the experts of a block, turned as the shapes say.
std::optional<Stack> FindStack(const SafetensorsEntries& entries, const std::string& name,
                               const Architecture& architecture);

// The matrices in one tensor, whatever their role: one, or those of all experts of a block.
struct Matrices {
  std::vector<Matrix> matrices;
  std::optional<Stack> stack;
  std::string why_none;
};
Matrices ListMatrices(const SafetensorsEntries& entries, const std::string& name,
                      const Architecture& architecture);

// Why a tensor stays as it is by default, whatever the scheme; empty for linear layers.
std::string ReasonToKeep(std::string_view name, const Matrices& found,
                         const Architecture& architecture);

}  // namespace quantd::checkpoint

// What the tensors of a model are, from their names and shapes and the model's family.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "formats/safetensors.h"

namespace quantd::checkpoint {

// What config.json says; empty and 0 where it does not.
struct Architecture {
  std::string model_type;
  int64_t hidden_size = 0;
};

// Such as "Llama"; empty for one that is not known.
std::string_view FamilyName(const Architecture& architecture);

// "gpt2" for tensors that only GPT-2 has; or else empty.
std::string GuessModelType(const SafetensorsEntries& entries);

// Whether the family stores this layer as [inputs, outputs].
bool IsStoredTransposed(const Architecture& architecture, std::string_view layer);

// The linear layers that a loader builds although a checkpoint may lack them, being tied or new.
std::vector<std::string> ImpliedHeads(const Architecture& architecture);

// Why a layer stays in floats by default, such as "router"; empty for an ordinary one.
std::string_view RoleOf(std::string_view layer);
inline constexpr std::string_view kEmbeddingRole = "embedding";
inline constexpr std::string_view kNormRole = "norm";
inline constexpr std::string_view kTowerRole = "vision or audio tower";
// The first name in the path of a layer of kTowerRole that says so, such as "visual".
std::string_view TowerOf(std::string_view layer);

// What the layers that loaders fuse into one matrix have in common; empty for any other layer.
std::string FusionKey(std::string_view layer);

// "a.b.c" for the tensor "c" of the layer "a.b", which may be empty.
std::string TensorName(std::string_view layer, std::string_view part);
// The reverse.
std::pair<std::string_view, std::string_view> SplitName(std::string_view tensor);

// Puts "layers.2" before "layers.10".
bool NaturalLess(const std::string& a, const std::string& b);

// The [n, k] weights of a layer, and where they lie in a float tensor.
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

// The matrices in one tensor, whatever their role: one, or those of all experts of a layer.
struct Matrices {
  std::vector<Matrix> matrices;
  std::string why_none;
};
Matrices ListMatrices(const SafetensorsEntries& entries, const std::string& name,
                      const Architecture& architecture);

}  // namespace quantd::checkpoint

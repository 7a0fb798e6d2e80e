// The dotted names of tensors and layers.

#pragma once

#include <string>
#include <string_view>
#include <utility>

namespace quantd::checkpoint {

// "a.b.c" for the tensor "c" of the layer "a.b", which may be empty.
std::string TensorName(std::string_view layer, std::string_view part);
// The reverse.
std::pair<std::string_view, std::string_view> SplitName(std::string_view tensor);

bool IsNumber(std::string_view part);
// "layers.*.mlp" for "layers.12.mlp".
std::string WithoutNumbers(std::string_view name);

// "mlp.experts" for "mlp.experts.7.up_proj"; empty for a layer that is no expert's.
std::string_view ExpertsOf(std::string_view layer);

// Whether a tensor is named as a scale of the key-value cache.
bool IsCacheScale(std::string_view tensor);

// Puts "layers.2" before "layers.10".
bool NaturalLess(const std::string& a, const std::string& b);

// Whether a shell pattern matches a run of the dotted parts of `name`: "q_proj", "layers.0" and
// "layers.*.mlp" all match something of "model.layers.0.mlp.q_proj.weight".
bool Matches(std::string_view pattern, std::string_view name);

// `words` are separated by spaces.
bool IsOneOf(std::string_view word, std::string_view words);

}  // namespace quantd::checkpoint

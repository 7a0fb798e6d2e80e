#include "client/checkpoint/matrices.h"

#include "client/checkpoint/names.h"

namespace quantd::checkpoint {
namespace {

constexpr int64_t kMaxExperts = 1 << 14;

// Releases of one family differ, so shapes come first. With H the hidden size and I the experts',
// gate_up_proj and down_proj are [E, 2I, H] and [E, H, I], or else [E, H, 2I] and [E, I, H].
bool IsTransposed(const SafetensorsEntries& entries, const Stack& stack, int64_t hidden_size) {
  const auto [parent, own] = SplitName(stack.tensor);
  if (!IsOneOf(own, "gate_up_proj down_proj")) return stack.transposed;
  const bool is_down = own == "down_proj";
  const Shape& shape = entries.at(stack.tensor).shape;
  const auto other = entries.find(TensorName(parent, is_down ? "gate_up_proj" : "down_proj"));
  if (other != entries.end() && other->second.shape.size() == 3) {
    const Shape& up = is_down ? other->second.shape : shape;
    const Shape& down = is_down ? shape : other->second.shape;
    if (up[1] == 2 * down[2] && up[2] == down[1]) return false;
    if (up[1] == down[2] && up[2] == 2 * down[1]) return true;
  } else if ((shape[1] == hidden_size) != (shape[2] == hidden_size)) {
    return (shape[1] == hidden_size) != is_down;
  }
  return stack.transposed;
}

Matrices SplitExperts(const Stack& stack, const Shape& shape, Matrix matrix) {
  const auto part_count = static_cast<int64_t>(stack.parts.size());
  matrix.transposed = stack.transposed;
  matrix.stored_rows = shape[matrix.transposed ? 2 : 1];
  matrix.k = shape[matrix.transposed ? 1 : 2];
  matrix.n = matrix.stored_rows / part_count;
  if (matrix.stored_rows % part_count != 0 || shape[0] > kMaxExperts) {
    return {.why_none = "fused experts of an unknown shape"};
  }
  Matrices result{.stack = stack};
  for (matrix.expert = 0; matrix.expert < shape[0]; ++matrix.expert) {
    for (int64_t part = 0; part < part_count; ++part) {
      matrix.layer = stack.Layer(matrix.expert, part);
      matrix.first_row = part * matrix.n;
      result.matrices.push_back(matrix);
    }
  }
  return result;
}

}  // namespace

std::string GuessModelType(const SafetensorsEntries& entries) {
  // Other families have these names too, but for matrices with more rows than columns.
  for (const auto& [name, entry] : entries) {
    if (entry.shape.size() != 2 || entry.size_bytes == 0) continue;
    if ((name.ends_with("attn.c_attn.weight") && entry.shape[1] == 3 * entry.shape[0]) ||
        (name.ends_with("mlp.c_fc.weight") && entry.shape[1] == 4 * entry.shape[0])) {
      return "gpt2";
    }
  }
  return "";
}

std::optional<Stack> FindStack(const SafetensorsEntries& entries, const std::string& name,
                               const Architecture& architecture) {
  const SafetensorsEntry& entry = entries.at(name);
  if (entry.shape.size() != 3 || entry.size_bytes == 0) return std::nullopt;
  std::optional<Stack> stack = architecture.FindStack(name);
  if (stack) stack->transposed = IsTransposed(entries, *stack, architecture.hidden_size());
  return stack;
}

Matrices ListMatrices(const SafetensorsEntries& entries, const std::string& name,
                      const Architecture& architecture) {
  const SafetensorsEntry& entry = entries.at(name);
  const Shape& shape = entry.shape;
  const auto [layer, part] = SplitName(name);
  const std::optional<Stack> stack = FindStack(entries, name, architecture);
  if (!stack && part != "weight") {
    return {.why_none = part.ends_with("bias") ? "bias" : "not named *.weight"};
  }
  if (!stack && shape.size() != 2) return {.why_none = "not a matrix"};
  if (!entry.dtype() || !IsWideFloat(*entry.dtype())) return {.why_none = "not F16, BF16 or F32"};
  if (entry.size_bytes == 0) return {.why_none = "empty"};

  Matrix matrix{.layer = std::string(layer), .tensor = name, .dtype = *entry.dtype()};
  if (stack) return SplitExperts(*stack, shape, matrix);
  matrix.transposed = architecture.Is(Trait::kTransposed, layer);
  matrix.n = matrix.stored_rows = shape[matrix.transposed ? 1 : 0];
  matrix.k = shape[matrix.transposed ? 0 : 1];
  return {.matrices = {matrix}};
}

std::string ReasonToKeep(std::string_view name, const Matrices& found,
                         const Architecture& architecture) {
  const auto [layer, part] = SplitName(name);
  if (part != "weight" && found.matrices.empty()) return found.why_none;
  const Role role = architecture.RoleOf(found.stack ? found.matrices[0].layer : layer);
  return role == Role::kLinear ? found.why_none : std::string(Name(role));
}

}  // namespace quantd::checkpoint

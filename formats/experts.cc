#include "formats/experts.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "formats/layouts/capacity.h"
#include "formats/presets.h"
#include "formats/stack.h"
#include "formats/status.h"

namespace quantd {
namespace {

// Spells out what one expert leaves implied and another needs.
absl::Status MatchTensors(std::span<Quantized> experts) {
  const auto any_has = [&](std::optional<Tensor> Quantized::* member) {
    return std::ranges::any_of(experts, [&](const Quantized& one) { return !!(one.*member); });
  };
  const bool zeros = any_has(&Quantized::zeros);
  const bool offsets = any_has(&Quantized::offsets);
  const bool g_idx = any_has(&Quantized::g_idx);
  for (Quantized& expert : experts) {
    if (zeros) {
      ABSL_ASSIGN_OR_RETURN(expert.zeros, layouts::ZerosOf(expert));
    }
    if (offsets && !expert.offsets) {
      ABSL_ASSIGN_OR_RETURN(
          expert.offsets,
          Tensor::Zeros(DType::kFloat16, ScalesShape(expert.scheme, expert.n, expert.k)));
    }
    if (g_idx) {
      ABSL_ASSIGN_OR_RETURN(expert.g_idx, layouts::GroupIndexOf(expert));
    }
    expert.scheme.symmetric = !zeros && !offsets;
  }
  return absl::OkStatus();
}

absl::Status CheckExpertsAgree(const Quantized& block, size_t index, const Quantized& first) {
  Quantized alike = block;
  alike.scheme.symmetric = first.scheme.symmetric;
  ABSL_RETURN_IF_ERROR(CheckAlike(alike, index, first));
  if (block.n != first.n) {
    return InvalidArgument("N is ", block.n, " in block ", index, " but ", first.n,
                           " in block 0; stack experts of one shape");
  }
  if (block.tensor_scale.value_or(TensorScale{}).divides ==
      first.tensor_scale.value_or(TensorScale{}).divides) {
    return absl::OkStatus();
  }
  return InvalidArgument("tensor_scale divides in only one of the blocks 0 and ", index,
                         "; quantize the blocks by one rule");
}

absl::Status JoinTensorScales(std::span<const Quantized> experts, Quantized& result) {
  const auto scaled = std::ranges::find_if(
      experts, [](const Quantized& expert) { return expert.tensor_scale.has_value(); });
  if (scaled == experts.end()) return absl::OkStatus();
  result.tensor_scale = TensorScale{1, scaled->tensor_scale->divides};
  ABSL_ASSIGN_OR_RETURN(result.expert_scales, Tensor::Zeros(DType::kFloat32, {result.experts}));
  std::ranges::transform(
      experts, result.expert_scales->mutable_data<float>(),
      [](const Quantized& expert) { return expert.tensor_scale.value_or(TensorScale{}).value; });
  return absl::OkStatus();
}

}  // namespace

Tensor EntryOf(const Tensor& tensor, int64_t index) {
  return tensor.Rows(index, 1).Reshaped({tensor.shape().begin() + 1, tensor.shape().end()});
}

absl::StatusOr<Tensor> StackEntries(std::span<const Tensor> entries) {
  std::vector<Tensor> parts;
  parts.reserve(entries.size());
  for (const Tensor& entry : entries)
    parts.push_back(entry.Reshaped(WithExperts(1, entry.shape())));
  return Concatenate(parts);
}

Shape WithExperts(int64_t experts, Shape shape) {
  if (experts != 0) shape.insert(shape.begin(), experts);
  return shape;
}

Shape ShapeOf(const Quantized& matrix) { return WithExperts(matrix.experts, {matrix.n, matrix.k}); }

absl::Status CheckExpertShape(const Shape& shape) {
  if (shape[0] >= 1 && shape[0] <= kMaxExperts && shape[1] <= kMaxRows / shape[0]) {
    return ByteSize(DType::kFloat32, shape).status();
  }
  return InvalidArgument("shape is ", ShapeText(shape), "; use 1 to ", kMaxExperts,
                         " experts, with at most ", kMaxRows, " rows in all");
}

absl::Status CheckMayHaveExperts(Sparsity sparsity) {
  if (sparsity == Sparsity::kDense) return absl::OkStatus();
  return InvalidArgument("scheme.sparsity is ", Name(sparsity),
                         ", but only a dense matrix can have experts; leave it out, or keep each "
                         "expert as a matrix of its own");
}

Quantized ExpertOf(const Quantized& matrix, int64_t expert) {
  Quantized own = matrix;
  if (matrix.experts == 0) return own;
  own.experts = 0;
  if (matrix.expert_scales && own.tensor_scale) {
    own.tensor_scale->value = matrix.expert_scales->FloatAt(expert);
  }
  own.expert_scales.reset();
  own.codes = EntryOf(matrix.codes, expert);
  for (const QuantizedField& field : kOptionalTensors) {
    if (std::optional<Tensor>& tensor = own.*field.member) tensor = EntryOf(*tensor, expert);
  }
  return own;
}

Quantized SliceExperts(const Quantized& matrix, int64_t first, int64_t count) {
  Quantized slice = matrix;
  slice.experts = count;
  slice.codes = matrix.codes.Rows(first, count);
  for (const QuantizedField& field : kOptionalTensors) {
    if (std::optional<Tensor>& tensor = slice.*field.member) tensor = tensor->Rows(first, count);
  }
  return slice;
}

absl::StatusOr<Quantized> StackExperts(std::span<const Quantized> blocks) {
  if (blocks.empty()) return InvalidArgument("there are no experts to stack; give at least one");
  const Quantized& first = blocks.front();
  ABSL_RETURN_IF_ERROR(CheckMayHaveExperts(first.scheme.sparsity));
  int64_t count = 0;
  for (size_t i = 0; i < blocks.size(); ++i) {
    ABSL_RETURN_IF_ERROR(CheckExpertsAgree(blocks[i], i, first));
    count += MatrixCount(blocks[i]);
  }
  ABSL_RETURN_IF_ERROR(CheckExpertShape({count, first.n, first.k}));
  std::vector<Quantized> experts;
  for (const Quantized& block : blocks) {
    for (int64_t i = 0; i < MatrixCount(block); ++i) experts.push_back(ExpertOf(block, i));
  }
  ABSL_RETURN_IF_ERROR(MatchTensors(experts));

  Quantized result = experts.front();
  result.experts = count;
  std::vector<Tensor> entries(count);
  std::ranges::transform(experts, entries.begin(), &Quantized::codes);
  ABSL_ASSIGN_OR_RETURN(result.codes, StackEntries(entries));
  for (const QuantizedField& field : kOptionalTensors) {
    if (!(result.*field.member)) continue;
    std::ranges::transform(experts, entries.begin(),
                           [&](const Quantized& expert) { return *(expert.*field.member); });
    ABSL_ASSIGN_OR_RETURN(result.*field.member, StackEntries(entries));
  }
  const bool share_a_scale = std::ranges::all_of(blocks, [&](const Quantized& block) {
    return block.experts > 0 && !block.expert_scales && block.tensor_scale == first.tensor_scale;
  });
  ABSL_RETURN_IF_ERROR(share_a_scale ? absl::OkStatus() : JoinTensorScales(experts, result));
  return result;
}

bool ShareInputScale(std::span<Quantized> blocks) {
  if (blocks.empty()) return false;
  std::optional<TensorScale> widest = blocks.front().input_scale;
  for (const Quantized& block : blocks) {
    if (widest && (!block.input_scale || block.input_scale->Apply(1) > widest->Apply(1))) {
      widest = block.input_scale;
    }
  }
  bool changed = false;
  for (Quantized& block : blocks) changed |= std::exchange(block.input_scale, widest) != widest;
  return changed;
}

}  // namespace quantd

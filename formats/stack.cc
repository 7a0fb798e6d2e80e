#include "formats/stack.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "formats/experts.h"
#include "formats/parallel.h"
#include "formats/presets.h"
#include "formats/status.h"

namespace quantd {
namespace {

std::string ScaleText(const std::optional<TensorScale>& scale) {
  if (!scale) return "none";
  return absl::StrCat(scale->divides ? "1 / " : "", absl::StrFormat("%.9g", scale->value));
}

template <typename Value>
absl::Status Differs(std::string_view field, size_t index, const Value& here, const Value& there,
                     std::string_view remedy = "quantize the blocks alike") {
  return InvalidArgument(field, " is ", here, " in block ", index, " but ", there, " in block 0; ",
                         remedy);
}

absl::Status CheckAgree(const Quantized& block, size_t index, const Quantized& first) {
  ABSL_RETURN_IF_ERROR(CheckAlike(block, index, first));
  if (block.tensor_scale != first.tensor_scale) {
    return Differs("tensor_scale", index, ScaleText(block.tensor_scale),
                   ScaleText(first.tensor_scale),
                   "quantize the blocks in one call, or give them one tensor_scale");
  }
  if (block.scheme.group_size == kPerTensor &&
      block.scales->FloatAt(0) != first.scales->FloatAt(0)) {
    return Differs("scales", index, block.scales->FloatAt(0), first.scales->FloatAt(0),
                   "quantize the blocks in one call, or per channel");
  }
  if (!block.g_idx && !first.g_idx) return absl::OkStatus();
  const QuantizedView here = block.View();
  const QuantizedView there = first.View();
  for (int64_t k = 0; k < first.k; ++k) {
    if (GroupOf(here, k) == GroupOf(there, k)) continue;
    return Differs(absl::StrCat("g_idx[", k, "]"), index, GroupOf(here, k), GroupOf(there, k));
  }
  return absl::OkStatus();
}

// Joins part(block) of every block along the first axis.
template <typename Part>
absl::StatusOr<Tensor> ConcatenateParts(std::span<const Quantized> blocks, const Part& part) {
  std::vector<Tensor> parts(blocks.size());
  std::ranges::transform(blocks, parts.begin(), part);
  return Concatenate(parts);
}

absl::StatusOr<Tensor> JoinRowStarts(std::span<const Quantized> blocks, int64_t block_rows) {
  ABSL_ASSIGN_OR_RETURN(Tensor result, Tensor::Zeros(DType::kInt64, {block_rows + 1}));
  auto* last = result.mutable_data<int64_t>();
  for (const Quantized& block : blocks) {
    const int64_t before = *last;
    const auto* starts = block.block_row_starts->data<int64_t>();
    for (int64_t i = 1; i < block.block_row_starts->size(); ++i) *++last = before + starts[i];
  }
  return result;
}

}  // namespace

absl::StatusOr<Tensor> Concatenate(std::span<const Tensor> parts) {
  Shape shape = parts.front().shape();
  for (const Tensor& part : parts.subspan(1)) shape[0] += part.dim(0);
  ABSL_ASSIGN_OR_RETURN(Tensor result, Tensor::Zeros(parts.front().dtype(), shape));
  auto* to = result.mutable_data<std::byte>();
  for (const Tensor& part : parts) {
    const std::span<const std::byte> from = part.bytes();
    ParallelFor(std::ssize(from), /*cost_per_item=*/1, [&](int64_t begin, int64_t end) {
      std::memcpy(to + begin, from.data() + begin, end - begin);
    });
    to += from.size();
  }
  return result;
}

absl::Status CheckAlike(const Quantized& block, size_t index, const Quantized& first) {
  if (block.k != first.k) return Differs("K", index, block.k, first.k, "stack rows of one length");
  if (block.scheme != first.scheme) {
    return Differs("scheme", index, Describe(block.scheme), Describe(first.scheme));
  }
  if (block.float_type() != first.float_type()) {
    return Differs(block.scales ? "the type of scales" : "the type of codes", index,
                   Name(block.float_type()), Name(first.float_type()));
  }
  if (block.input_scale == first.input_scale) return absl::OkStatus();
  return Differs("input_scale", index, ScaleText(block.input_scale), ScaleText(first.input_scale),
                 "give them one input_scale");
}

absl::StatusOr<Quantized> StackRows(std::span<const Quantized> blocks) {
  if (blocks.empty()) return InvalidArgument("there are no blocks to stack; give at least one");
  for (size_t i = 1; i < blocks.size(); ++i) {
    if ((blocks[i].experts > 0) == (blocks.front().experts > 0)) continue;
    return Differs("shape", i, ShapeText(ShapeOf(blocks[i])), ShapeText(ShapeOf(blocks.front())),
                   "give all blocks an axis of experts, or none");
  }
  if (blocks.front().experts > 0) return StackExperts(blocks);
  Quantized result = blocks.front();
  for (size_t i = 1; i < blocks.size(); ++i) {
    ABSL_RETURN_IF_ERROR(CheckAgree(blocks[i], i, blocks.front()));
    if (ScaleRowShift(result.scheme) == kFp8BlockShift && result.n % kFp8BlockSize != 0) {
      return InvalidArgument("N is ", blocks[i - 1].n, " in block ", i - 1, ", but ",
                             Describe(result.scheme), " shares its scales among ", kFp8BlockSize,
                             " rows; give every block but the last a multiple of that");
    }
    result.n += blocks[i].n;
  }
  ABSL_RETURN_IF_ERROR(ResolveScheme(SpecOf(result.scheme), result.n, result.k).status());
  ABSL_ASSIGN_OR_RETURN(result.codes, ConcatenateParts(blocks, &Quantized::codes));
  for (const QuantizedField& field : kOptionalTensors) {
    std::optional<Tensor>& tensor = result.*field.member;
    if (!tensor) continue;
    if (field.member == &Quantized::g_idx || result.scheme.group_size == kPerTensor) {
      ABSL_ASSIGN_OR_RETURN(tensor, tensor->Clone());
    } else if (field.member == &Quantized::block_row_starts) {
      ABSL_ASSIGN_OR_RETURN(tensor, JoinRowStarts(blocks, result.n / result.scheme.block_size));
    } else {
      const auto part = [&](const Quantized& block) { return *(block.*field.member); };
      ABSL_ASSIGN_OR_RETURN(tensor, ConcatenateParts(blocks, part));
    }
  }
  return result;
}

absl::StatusOr<Quantized> SliceRows(const Quantized& matrix, int64_t first, int64_t count) {
  Quantized result = matrix;
  result.n = count;
  const int64_t scale_rows = ScalesShape(matrix.scheme, count, matrix.k).front();
  for (const auto member : kRowTensors) {
    std::optional<Tensor>& tensor = result.*member;
    if (tensor) tensor = tensor->Rows(first >> ScaleRowShift(matrix.scheme), scale_rows);
  }
  if (matrix.scheme.sparsity != Sparsity::kBlock) {
    result.codes = matrix.codes.Rows(first, count);
    return result;
  }
  const int side = matrix.scheme.block_size;
  ABSL_ASSIGN_OR_RETURN(result.block_row_starts,
                        matrix.block_row_starts->Rows(first / side, count / side + 1).Clone());
  const std::span starts(result.block_row_starts->mutable_data<int64_t>(), count / side + 1);
  const int64_t first_block = starts.front();
  for (int64_t& start : starts) start -= first_block;
  result.codes = matrix.codes.Rows(first_block, starts.back());
  result.block_columns = matrix.block_columns->Rows(first_block, starts.back());
  return result;
}

int64_t LargestSliceBytes(const Quantized& matrix, int64_t rows) {
  int64_t largest = 0;
  for (int64_t first = 0; first < matrix.n; first += rows) {
    const absl::StatusOr<Quantized> slice =
        SliceRows(matrix, first, std::min(rows, matrix.n - first));
    largest = std::max(largest, slice.ok() ? slice->size_bytes() : matrix.size_bytes());
  }
  return largest;
}

}  // namespace quantd

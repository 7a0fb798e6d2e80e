#include "formats/layouts/capacity.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "formats/parallel.h"
#include "formats/presets.h"
#include "formats/status.h"

namespace quantd::layouts {
namespace {

int32_t NaturalGroup(const Scheme& scheme, int64_t k) {
  return scheme.grouped() ? static_cast<int32_t>(k / scheme.group_size) : 0;
}

absl::Status CheckGroups(const Capacity& capacity, const Quantized& m) {
  const int size = m.scheme.group_size;
  if (!capacity.short_group && m.scheme.grouped() && m.k % size != 0) {
    return InvalidArgument("K = ", m.k, " is not a multiple of the group size G = ", size,
                           ", and it has no short last group");
  }
  if (!capacity.group_sizes.empty() && std::ranges::count(capacity.group_sizes, size) == 0) {
    return InvalidArgument("the group size is ", size, ", and it has only ",
                           absl::StrJoin(capacity.group_sizes, " and "));
  }
  return absl::OkStatus();
}

// An integer code's weight is rounded to the type of its scale. So it is not enough that the scales
// convert exactly: each of their multiples must also round alike in both types.
absl::Status CheckScalesConvert(DType dtype, const Quantized& m) {
  if (m.scheme.preset == Preset::kFp8 && dtype == DType::kFloat32) return absl::OkStatus();
  const QuantizedView w = m.View();
  const int64_t groups = GroupCount(m.scheme, m.k);
  const std::optional<int64_t> changed = FindFirst(m.n * groups, 16, [&](int64_t i) {
    const GroupParams params = ParamsOf(w, i / groups, i % groups);
    for (uint32_t code = 0; code < 1U << CodeBits(m.scheme.preset); ++code) {
      if (ScaleInteger(dtype, code, params) != ScaleInteger(w.float_type, code, params))
        return true;
    }
    return false;
  });
  if (changed) {
    return InvalidArgument("the scales are ", Name(w.float_type), ", which it lacks, and ",
                           Name(dtype), " would change the weights under scales",
                           PositionText({{m.n, groups}}, *changed), " = ",
                           m.scales->FloatAt(*changed), " (quantizing with scale_dtype ",
                           Name(dtype), " avoids that)");
  }
  return absl::OkStatus();
}

absl::Status MatchConvention(std::string_view name, std::optional<TensorScale>& scale, bool divides,
                             bool may_round, std::vector<std::string>& notes) {
  if (!scale || scale->divides == divides) return absl::OkStatus();
  const float inverse = 1 / scale->value;
  const bool exact = double{inverse} * scale->value == 1;
  if (!IsFinite(inverse) || !(exact || may_round)) {
    return InvalidArgument("its ", name, divides ? " divides" : " multiplies",
                           ", and float32 does not hold the inverse of ", scale->value);
  }
  notes.push_back(
      absl::StrFormat("%s was inverted from %.9g to %.9g, %s, because in this layout it %s", name,
                      scale->value, inverse, exact ? "exactly" : "with one float32 rounding",
                      divides ? "divides" : "multiplies"));
  scale = TensorScale{inverse, divides};
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckMultiples(const Capacity& capacity, int64_t n, int64_t k) {
  std::vector<std::string> rules;
  for (const Multiples& of : capacity.multiples) {
    if (n % of.n == 0 && k % of.k == 0) return absl::OkStatus();
    rules.push_back(
        absl::StrCat("N a multiple of ", of.n, of.k > 1 ? absl::StrCat(" and K of ", of.k) : ""));
  }
  return InvalidArgument("the shape has N = ", n, " and K = ", k, ", and it needs ",
                         absl::StrJoin(rules, ", or "));
}

absl::StatusOr<Quantized> Fit(const Capacity& capacity, Quantized matrix,
                              std::vector<std::string>& notes) {
  if (matrix.scheme.sparsity != capacity.sparsity) {
    return InvalidArgument("the matrix is ", Name(matrix.scheme.sparsity), ", and it holds only ",
                           Name(capacity.sparsity), " ones");
  }
  ABSL_RETURN_IF_ERROR(CheckGroups(capacity, matrix));
  ABSL_RETURN_IF_ERROR(CheckMultiples(capacity, matrix.n, matrix.k));
  if (!capacity.asymmetric) {
    DropNeutralZeros(matrix);
    if (matrix.zeros) {
      return InvalidArgument("it is symmetric, and has no zero points but ",
                             ZeroCode(matrix.scheme.preset));
    }
  }
  if (!capacity.act_order || matrix.scheme.group_size == kPerChannel) {
    DropNeutralGroupIndex(matrix);
    if (matrix.g_idx) return InvalidArgument("it has no act-order (g_idx)");
  }
  if (capacity.check != nullptr) {
    ABSL_RETURN_IF_ERROR(capacity.check(matrix));
  }
  if (!capacity.scale_types.empty() &&
      std::ranges::count(capacity.scale_types, matrix.float_type()) == 0) {
    ABSL_RETURN_IF_ERROR(CheckScalesConvert(capacity.scale_types.front(), matrix));
    ABSL_ASSIGN_OR_RETURN(matrix.scales, matrix.scales->Cast(capacity.scale_types.front()));
    notes.push_back(absl::StrCat("the scales were converted to ", Name(matrix.float_type()),
                                 ", which changes no weight"));
  }
  if (matrix.input_scale && !capacity.input_scale) {
    matrix.input_scale.reset();
    notes.emplace_back("input_scale was left out, because this layout has no place for it");
  }
  const bool nvfp4 = IsNvfp4(matrix.scheme.preset);
  ABSL_RETURN_IF_ERROR(MatchConvention("tensor_scale", matrix.tensor_scale, capacity.scales_divide,
                                       /*may_round=*/nvfp4, notes));
  ABSL_RETURN_IF_ERROR(MatchConvention("input_scale", matrix.input_scale, capacity.scales_divide,
                                       /*may_round=*/true, notes));
  return matrix;
}

void DropNeutralZeros(Quantized& matrix) {
  const QuantizedView w = matrix.View();
  const int64_t count = matrix.n * GroupCount(matrix.scheme, matrix.k);
  const uint32_t neutral = ZeroCode(matrix.scheme.preset);
  if (matrix.zeros && !FindFirst(count, 1, [&](int64_t i) { return w.zeros[i] != neutral; })) {
    matrix.zeros.reset();
  }
  if (matrix.offsets &&
      !FindFirst(count, 1, [&](int64_t i) { return (w.offsets[i] & 0x7FFF) != 0; })) {
    matrix.offsets.reset();
  }
  matrix.scheme.symmetric = !matrix.zeros && !matrix.offsets;
}

void DropNeutralGroupIndex(Quantized& matrix) {
  if (!matrix.g_idx) return;
  const auto* groups = matrix.g_idx->data<int32_t>();
  const auto moved = [&](int64_t k) { return groups[k] != NaturalGroup(matrix.scheme, k); };
  if (!FindFirst(matrix.k, 1, moved)) matrix.g_idx.reset();
}

absl::StatusOr<Tensor> ZerosOf(const Quantized& matrix) {
  if (matrix.zeros) return *matrix.zeros;
  ABSL_ASSIGN_OR_RETURN(
      Tensor zeros, Tensor::Zeros(DType::kUInt8, {matrix.n, GroupCount(matrix.scheme, matrix.k)}));
  std::fill_n(zeros.mutable_data<uint8_t>(), zeros.size(), ZeroCode(matrix.scheme.preset));
  return zeros;
}

absl::StatusOr<Tensor> GroupIndexOf(const Quantized& matrix) {
  if (matrix.g_idx) return *matrix.g_idx;
  ABSL_ASSIGN_OR_RETURN(Tensor groups, Tensor::Zeros(DType::kInt32, {matrix.k}));
  for (int64_t k = 0; k < matrix.k; ++k) {
    groups.mutable_data<int32_t>()[k] = NaturalGroup(matrix.scheme, k);
  }
  return groups;
}

}  // namespace quantd::layouts

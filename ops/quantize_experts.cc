#include "ops/quantize_experts.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_replace.h"
#include "formats/experts.h"
#include "formats/loss_sum.h"
#include "formats/placement.h"
#include "formats/status.h"

namespace quantd {
namespace {

absl::Status Renamed(
    const absl::Status& status,
    std::initializer_list<std::pair<std::string_view, std::string_view>> replacements) {
  return {status.code(), absl::StrReplaceAll(status.message(), replacements)};
}

// Whether a tensor that has `rank` extents for one matrix has an axis of experts too.
bool IsForEach(const std::optional<Tensor>& tensor, int rank) {
  return tensor && tensor->rank() == rank + 1;
}

absl::Status CheckExpertSource(const Tensor& source, const std::string& field,
                               const QuantizeOptions& options) {
  if (source.rank() != 3 || !IsWideFloat(source.dtype())) {
    return InvalidArgument(field, " is ", source.Describe(),
                           "; use [N, K] or [E, N, K] of float16, bfloat16 or float32, and give "
                           "all sources an axis of experts, or none");
  }
  ABSL_RETURN_IF_ERROR(Prefixed(field + ".", CheckExpertShape(source.shape())));
  const auto check = [&](std::string_view name, const std::optional<Tensor>& tensor, int rank) {
    if (!IsForEach(tensor, rank) || tensor->dim(0) == source.dim(0)) return absl::OkStatus();
    return InvalidArgument(name, " is ", tensor->Describe(), ", but ", field, " has ",
                           source.dim(0), " experts; give one for each, or one without that axis");
  };
  ABSL_RETURN_IF_ERROR(check("hessian", options.hessian, 2));
  return check("g_idx", options.g_idx, 1);
}

absl::StatusOr<std::vector<QuantizeCall>> PlanExperts(const Tensor& source,
                                                      const std::string& field,
                                                      const QuantizeOptions& options) {
  ABSL_RETURN_IF_ERROR(CheckExpertSource(source, field, options));
  const bool own_hessians = IsForEach(options.hessian, 2);
  std::vector<QuantizeCall> calls;
  for (int64_t expert = 0; expert < source.dim(0); ++expert) {
    QuantizeOptions own = options;
    if (own_hessians) own.hessian = EntryOf(*options.hessian, expert);
    if (IsForEach(options.g_idx, 1)) own.g_idx = EntryOf(*options.g_idx, expert);
    absl::StatusOr<QuantizeCall> call =
        MakeQuantizeCall({EntryOf(source, expert)}, own, SurveyTime::kInDoubt);
    if (!call.ok()) {
      const std::string index = absl::StrCat("[", expert, "]");
      return Renamed(call.status(),
                     {{"sources[0]", field + index},
                      {"hessian[", own_hessians ? "hessian" + index + "[" : "hessian["}});
    }
    if (calls.empty() || own_hessians) {
      calls.push_back(*std::move(call));
    } else {
      calls.back().sources.push_back(std::move(call->sources.front()));
    }
  }
  return calls;
}

absl::StatusOr<QuantizeResult> JoinResults(std::span<const QuantizeResult> experts) {
  QuantizeResult all;
  std::vector<Quantized> matrices;
  for (const auto& [matrix, loss, note] : experts) {
    if (all.note.empty() && !note.empty()) {
      all.note = absl::StrCat("in expert ", matrices.size(), ", ", note);
    }
    matrices.push_back(matrix);
    all.loss = all.loss + loss;
  }
  ABSL_ASSIGN_OR_RETURN(all.matrix, StackExperts(matrices));
  return all;
}

}  // namespace

absl::StatusOr<QuantizePlan> QuantizePlan::Make(std::vector<Tensor> sources,
                                                const QuantizeOptions& options) {
  QuantizePlan plan;
  plan.has_experts_ = !sources.empty() && sources.front().rank() == 3;
  if (!plan.has_experts_) {
    ABSL_ASSIGN_OR_RETURN(plan.calls_.emplace_back().emplace_back(),
                          MakeQuantizeCall(std::move(sources), options, SurveyTime::kInDoubt));
    return plan;
  }
  ABSL_RETURN_IF_ERROR(CheckMayHaveExperts(options.scheme.sparsity));
  for (size_t i = 0; i < sources.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(plan.calls_.emplace_back(),
                          PlanExperts(sources[i], absl::StrCat("sources[", i, "]"), options));
  }
  return plan;
}

absl::StatusOr<std::vector<QuantizeResult>> QuantizePlan::Run(Quantize quantize) const {
  if (!has_experts_) return quantize(calls_.front().front());
  const PlacementScope scratch(nullptr);
  std::vector<QuantizeResult> results;
  for (const std::vector<QuantizeCall>& calls : calls_) {
    std::vector<QuantizeResult> experts;
    for (const QuantizeCall& call : calls) {
      absl::StatusOr<std::vector<QuantizeResult>> some = quantize(call);
      if (!some.ok()) {
        const std::string field = absl::StrCat("sources[", results.size(), "][");
        return Renamed(some.status(), {{"sources[0]", absl::StrCat(field, experts.size(), "]")},
                                       {"sources[", field}});
      }
      std::ranges::move(*some, std::back_inserter(experts));
    }
    ABSL_ASSIGN_OR_RETURN(results.emplace_back(), JoinResults(experts));
  }
  return results;
}

absl::StatusOr<Tensor> DequantizeEach(
    const Quantized& matrix, DType dtype,
    absl::FunctionRef<absl::StatusOr<Tensor>(const Quantized&)> dequantize) {
  if (matrix.experts == 0) return dequantize(matrix);
  ABSL_ASSIGN_OR_RETURN(Tensor all, PlacedTensor(dtype, ShapeOf(matrix)));
  const PlacementScope scratch(nullptr);
  for (int64_t expert = 0; expert < matrix.experts; ++expert) {
    ABSL_ASSIGN_OR_RETURN(const Tensor own, dequantize(ExpertOf(matrix, expert)));
    CopyBytes(all.mutable_data<std::byte>() + expert * own.size_bytes(), own.bytes());
  }
  return all;
}

}  // namespace quantd

#include "client/checkpoint/budget.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/checkpoint/names.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

constexpr int kGroupSizes[] = {128, 64, 32};
constexpr int kMeasuredGroupSize = 32;
// What the loss of real layers is multiplied by: as their groups double, with zero points, and in
// NVFP4 beside the measured scheme.
constexpr double kLossOfADoubling = 1.22;
constexpr double kLossWithZeroPoints = 0.81;
constexpr double kLossOfNvfp4 = 0.72;
// For each weight. Layers that were not measured get the bits that no other wants.
constexpr double kLeastSensitivity = 1e-30;

// transformers reads the experts of all blocks by one scheme, and only as symmetric integers.
constexpr const char* kExperts = "experts";

// What a budget may buy. Each includes those before it, and fewer loaders take it.
enum class Range : uint8_t { kGroupsAndBytes, kZeroPoints, kNvfp4 };

double BitsOf(const Scheme& scheme, const Rounding& rounding, const Matrix& matrix) {
  const int code_bits = CodeBits(scheme.preset);
  const bool is_fp4 = CodeTypeOf(scheme.preset) == CodeType::kE2m1;
  const DType scale_type = rounding.options.scale_dtype.value_or(matrix.dtype);
  const int64_t group_bits =
      (is_fp4 ? 8 : 8 * SizeOf(scale_type)) + (scheme.symmetric ? 0 : code_bits);
  const bool has_groups = scheme.grouped() && scheme.preset != Preset::kFp8;
  const int64_t groups = has_groups ? CeilDiv(matrix.k, scheme.group_size) : 1;
  const int64_t row_bits =
      matrix.k * (rounding.form.in_bytes ? 8 : code_bits) + groups * group_bits;
  return static_cast<double>(matrix.n * row_bits);
}

// As a multiple of a sensitivity.
double LossOf(const Scheme& scheme, int64_t k) {
  if (IsNvfp4(scheme.preset)) return kLossOfNvfp4;
  const auto size = static_cast<double>(scheme.grouped() ? scheme.group_size : k);
  return std::pow(kLossOfADoubling, std::log2(size / kMeasuredGroupSize)) *
         std::pow(4, 4 - CodeBits(scheme.preset)) * (scheme.symmetric ? 1 : kLossWithZeroPoints);
}

double WeightCount(const Work& work) {
  int64_t count = 0;
  for (const Rounding& rounding : work.roundings) {
    for (const Matrix& matrix : rounding.matrices) count += matrix.n * matrix.k;
  }
  return static_cast<double>(count);
}

// Layers that must share a scheme.
struct Partners {
  struct Option {
    Scheme scheme;
    double bits = 0;
    double loss = 0;
  };
  std::vector<const Rounding*> roundings;
  std::vector<Option> options;  // The first is the plan's.
  size_t chosen = 0;
};

// 8 bits, and for w4a16 other 4-bit schemes unless the user chose the size of its groups.
std::vector<Scheme> SchemesFor(const Partners& partners, const Request& request, Range range) {
  const Scheme& planned = partners.roundings.front()->form.scheme;
  const bool is_open = planned.preset == Preset::kW4a16 && request.options.scheme.group_size == 0;
  const auto divides = [&](int size) {
    return std::ranges::all_of(partners.roundings,
                               [size](const Rounding* one) { return one->form.k % size == 0; });
  };
  std::vector<Scheme> schemes = {planned};
  Scheme wide{Preset::kW8a16, kPerChannel};
  for (const int size : kGroupSizes) {
    if (!divides(size)) continue;
    if (!wide.grouped()) wide.group_size = size;
    if (!is_open) continue;
    schemes.emplace_back(planned).group_size = size;
    if (range >= Range::kZeroPoints) schemes.push_back({Preset::kW4a16, size, /*symmetric=*/false});
  }
  const bool is_dense = planned.sparsity == Sparsity::kDense;
  if (is_open && is_dense && range >= Range::kNvfp4 && divides(kNvfp4GroupSize)) {
    schemes.push_back({Preset::kNvfp4a16, kNvfp4GroupSize});
  }
  schemes.push_back(wide);
  return schemes;
}

std::vector<Partners> ListPartners(const Work& plan, const Request& request,
                                   const Sensitivities& sensitivities, Range range) {
  std::map<std::string, Partners> by_key;
  for (const Rounding& rounding : plan.roundings) {
    if (Name(rounding.form.scheme.preset) != request.options.scheme.name ||
        rounding.form.in_bytes) {
      continue;
    }
    const std::string& layer = rounding.matrices.front().layer;
    const std::string key =
        ExpertsOf(layer).empty() ? plan.floats->source().architecture().FusionKey(layer) : kExperts;
    by_key[key.empty() ? layer : key].roundings.push_back(&rounding);
  }
  std::vector<Partners> all;
  for (auto& [key, partners] : by_key) {
    const Range own = key == kExperts ? Range::kGroupsAndBytes : range;
    for (const Scheme& scheme : SchemesFor(partners, request, own)) {
      Partners::Option option{scheme};
      for (const Rounding* rounding : partners.roundings) {
        for (const Matrix& matrix : rounding->matrices) {
          const auto found = sensitivities.find(matrix.layer);
          const double least = kLeastSensitivity * static_cast<double>(matrix.n * matrix.k);
          option.bits += BitsOf(scheme, *rounding, matrix);
          option.loss += LossOf(scheme, matrix.k) *
                         (found == sensitivities.end() ? least : std::max(found->second, least));
        }
      }
      partners.options.push_back(option);
    }
    all.push_back(std::move(partners));
  }
  return all;
}

// Takes the step that gains most for each bit, if any fits in `spare_bits`.
bool TakeBestStep(std::vector<Partners>& all, double& spare_bits) {
  Partners* best = nullptr;
  size_t best_option = 0;
  double best_rate = 0;
  for (Partners& partners : all) {
    const Partners::Option& now = partners.options[partners.chosen];
    for (size_t i = 0; i < partners.options.size(); ++i) {
      const double cost = partners.options[i].bits - now.bits;
      if (cost <= 0 || cost > spare_bits) continue;
      if (const double rate = (now.loss - partners.options[i].loss) / cost; rate > best_rate) {
        best = &partners;
        best_option = i;
        best_rate = rate;
      }
    }
  }
  if (best == nullptr) return false;
  spare_bits -= best->options[best_option].bits - best->options[best->chosen].bits;
  best->chosen = best_option;
  return true;
}

std::map<std::string, Override> SpendWithin(Range range, const Work& plan, const Request& request,
                                            const Sensitivities& sensitivities) {
  std::vector<Partners> all = ListPartners(plan, request, sensitivities, range);
  double spare_bits = (request.bits - MeanBits(plan)) * WeightCount(plan);
  while (TakeBestStep(all, spare_bits)) {
  }
  std::map<std::string, Override> choices;
  for (const Partners& partners : all) {
    if (partners.chosen == 0) continue;
    const Scheme& scheme = partners.options[partners.chosen].scheme;
    for (const Rounding* rounding : partners.roundings) {
      for (const Matrix& matrix : rounding->matrices) {
        choices[matrix.tensor] = {.scheme = std::string(Name(scheme.preset)),
                                  .group_size = scheme.group_size,
                                  .adds_zero_points = !scheme.symmetric};
      }
    }
  }
  return choices;
}

// With the same layers quantized, and in the same type.
bool LoadsAsWell(const Work& mixed, const Work& plan) {
  const auto is_no_worse = [&](const Verdict& now, const Verdict& before) {
    return now.outcome <= before.outcome || plan.loader.value_or(now.loader) != now.loader;
  };
  const Checkpoint& source = plan.floats->source();
  return WeightCount(mixed) == WeightCount(plan) &&
         std::ranges::equal(mixed.verdicts, plan.verdicts, is_no_worse) &&
         DTypeForTransformers(mixed.MakeOffer(source)) ==
             DTypeForTransformers(plan.MakeOffer(source));
}

}  // namespace

double MeanBits(const Work& work) {
  double bits = 0;
  for (const Rounding& rounding : work.roundings) {
    for (const Matrix& matrix : rounding.matrices) {
      bits += BitsOf(rounding.form.scheme, rounding, matrix);
    }
  }
  return bits / WeightCount(work);
}

absl::Status CheckBudget(const Work& plan, const Request& request) {
  ABSL_ASSIGN_OR_RETURN(const Preset preset, ParsePreset(request.options.scheme.name));
  if (CodeBits(preset) != 4) {
    return InvalidArgument("--bits is set, but --scheme is ", Name(preset),
                           "; start from one with 4 bits, such as w4a16");
  }
  if (plan.layout != "compressed_tensors") {
    return InvalidArgument("--bits is set, but a config of the layout ", plan.layout,
                           " has one scheme for all layers; use --layout compressed_tensors");
  }
  const double least = MeanBits(plan);
  if (request.bits >= least) return absl::OkStatus();
  return InvalidArgument(absl::StrFormat(
      "--bits is %g, but the schemes take %.2f bits a weight with their scales; give more",
      request.bits, std::ceil(100 * least) / 100));
}

std::map<std::string, Override> SpendBudget(const Work& plan, const Request& request,
                                            const Sensitivities& sensitivities) {
  for (const Range range : {Range::kNvfp4, Range::kZeroPoints}) {
    Request trial = request;
    trial.choices = SpendWithin(range, plan, request, sensitivities);
    const absl::StatusOr<Work> mixed = PrepareQuantize(plan.floats->source(), trial, {});
    if (mixed.ok() && MeanBits(*mixed) <= request.bits && LoadsAsWell(*mixed, plan)) {
      return trial.choices;
    }
  }
  return SpendWithin(Range::kGroupsAndBytes, plan, request, sensitivities);
}

}  // namespace quantd::checkpoint

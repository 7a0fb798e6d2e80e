#include "formats/presets.h"

#include <algorithm>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_join.h"
#include "formats/status.h"

namespace quantd {
namespace {

constexpr int kBlockSizes[] = {16, 32, 64, 128};
constexpr int kDefaultBlockSize = 64;
// 128 * 127 * K must fit the int32 sum.
constexpr int64_t kMaxInt8Inputs = 131072;
// Inputs are indexed by int32, also after act-order groups have been padded.
constexpr int64_t kMaxInputs = int64_t{1} << 24;

absl::Status CheckShape(Preset preset, int64_t n, int64_t k) {
  if (n < 1 || k < 1) {
    return InvalidArgument("shape is [", n, ", ", k,
                           "]; a matrix needs at least one row and column");
  }
  if (n > kMaxRows) {
    return InvalidArgument("shape has N = ", n, ", but a matrix has at most ", kMaxRows,
                           " rows; split it");
  }
  const bool int8 = ActivationTypeOf(preset) == ActivationType::kInt8;
  const int64_t limit = int8 ? kMaxInt8Inputs : kMaxInputs;
  if (k > limit) {
    return InvalidArgument("shape has K = ", k, ", but ", Name(preset), " sums at most ", limit,
                           " inputs; split the matrix along K");
  }
  const int block = InfoOf(preset).group_sizes.front();
  if (CodeTypeOf(preset) == CodeType::kE2m1 && k % block != 0) {
    return InvalidArgument("shape has K = ", k, ", but ", Name(preset), " needs a multiple of ",
                           block, "; pad the matrix with zero columns");
  }
  return absl::OkStatus();
}

absl::StatusOr<int> ResolveGroupSize(const PresetInfo& info, int64_t asked, int64_t k) {
  const int64_t size = asked == 0 ? info.group_sizes.front() : asked;
  const auto offered = [&](int64_t g) { return std::ranges::count(info.group_sizes, g) > 0; };
  // However few its inputs, a block spans several rows.
  const bool blocks = info.preset == Preset::kFp8 && size == kFp8BlockSize;
  if (size >= k && offered(kPerChannel) && !blocks) return kPerChannel;
  if (offered(size)) return static_cast<int>(size);
  return InvalidArgument("scheme.group_size is ", asked, ", which ", info.name,
                         " does not have; use one of ", absl::StrJoin(info.group_sizes, ", "),
                         offered(kPerTensor)    ? " (-1 is per channel, and -2 per tensor)"
                         : offered(kPerChannel) ? " (-1 is per channel)"
                                                : "");
}

// Returns the block size, which is 0 for the other kinds of sparsity.
absl::StatusOr<int> ResolveSparsity(const PresetInfo& info, const SchemeSpec& spec, int64_t n,
                                    int64_t k) {
  if (spec.sparsity != Sparsity::kDense &&
      std::ranges::count(info.sparsities, spec.sparsity) == 0) {
    std::vector<std::string_view> others;
    for (const PresetInfo& other : Presets()) {
      if (std::ranges::count(other.sparsities, spec.sparsity) > 0) others.push_back(other.name);
    }
    return InvalidArgument("scheme.sparsity is ", Name(spec.sparsity), ", which ", info.name,
                           " does not have; use one of ", absl::StrJoin(others, ", "));
  }
  if (spec.sparsity == Sparsity::kTwoOfFour && k % 4 != 0) {
    return InvalidArgument("shape has K = ", k,
                           ", but 2:4 sparsity needs a multiple of 4; pad with zero columns");
  }
  if (spec.sparsity != Sparsity::kBlock) {
    if (spec.block_size == 0) return 0;
    return InvalidArgument("scheme.block_size is ", spec.block_size,
                           " without block sparsity; leave it out, or ask for block sparsity");
  }
  const int size = spec.block_size == 0 ? kDefaultBlockSize : spec.block_size;
  if (std::ranges::count(kBlockSizes, size) == 0 || n % size != 0 || k % size != 0) {
    return InvalidArgument("scheme.block_size is ", size, " for shape [", n, ", ", k,
                           "]; use one of ", absl::StrJoin(kBlockSizes, ", "),
                           " that divides both extents");
  }
  return size;
}

}  // namespace

std::span<const PresetInfo> Presets() {
  using enum Sparsity;
  // In the order of the enum.
  static const absl::NoDestructor<std::vector<PresetInfo>> presets({
      {Preset::kW4a16, "w4a16", {128, 64, 32, kPerChannel}, {kTwoOfFour}, true},
      {Preset::kW4a8, "w4a8", {128, kPerChannel}, {}, false},
      {Preset::kW4afp8, "w4afp8", {128, kPerChannel}, {}, true},
      {Preset::kNvfp4, "nvfp4", {kNvfp4GroupSize}, {}, false},
      {Preset::kNvfp4a16, "nvfp4a16", {kNvfp4GroupSize}, {}, false},
      {Preset::kW8a8, "w8a8", {kPerChannel}, {kTwoOfFour, kBlock}, false},
      {Preset::kW16a16, "w16a16", {kPerChannel}, {kTwoOfFour, kBlock}, false},
      {Preset::kW8a16, "w8a16", {128, 64, 32, kPerChannel}, {kTwoOfFour}, true},
      {Preset::kFp8, "fp8", {kPerChannel, kPerTensor, kFp8BlockSize}, {}, false},
      {Preset::kMxfp4, "mxfp4", {kMxfp4GroupSize}, {}, false},
      {Preset::kMxfp4afp8, "mxfp4afp8", {kMxfp4GroupSize}, {}, false},
  });
  return *presets;
}

const PresetInfo& InfoOf(Preset preset) { return Presets()[static_cast<size_t>(preset)]; }

absl::StatusOr<Preset> ParsePreset(std::string_view name) {
  std::vector<std::string_view> names;
  for (const PresetInfo& info : Presets()) {
    if (info.name == name) return info.preset;
    names.push_back(info.name);
  }
  return InvalidArgument("scheme.name is ", Quoted(name), "; use one of ",
                         absl::StrJoin(names, ", "));
}

std::string_view Name(Preset preset) { return InfoOf(preset).name; }

std::string_view Name(CodeType type) {
  constexpr std::string_view kNames[] = {"int4", "e2m1", "int8", "16-bit float", "int8", "e4m3"};
  return kNames[static_cast<int>(type)];
}

std::string_view Name(ActivationType type) {
  constexpr std::string_view kNames[] = {"float", "int8", "e4m3", "nvfp4"};
  return kNames[static_cast<int>(type)];
}

std::string_view Name(Sparsity sparsity) {
  constexpr std::string_view kNames[] = {"dense", "2:4", "block"};
  return kNames[static_cast<int>(sparsity)];
}

std::string Describe(const Scheme& scheme) {
  std::string text(Name(scheme.preset));
  if (ScaleRowShift(scheme) != 0) {
    text += scheme.grouped() ? " 128x128" : " per tensor";
  } else if (InfoOf(scheme.preset).group_sizes.size() > 1) {
    text += scheme.grouped() ? absl::StrCat(" g", scheme.group_size) : " per channel";
  }
  if (!scheme.symmetric) text += " asymmetric";
  if (scheme.sparsity != Sparsity::kDense) absl::StrAppend(&text, " ", Name(scheme.sparsity));
  if (scheme.sparsity == Sparsity::kBlock) absl::StrAppend(&text, " ", scheme.block_size);
  if (scheme.input_group_size != 0) absl::StrAppend(&text, " inputs g", scheme.input_group_size);
  return text;
}

SchemeSpec SpecOf(const Scheme& scheme) {
  return {std::string(Name(scheme.preset)),
          scheme.group_size,
          scheme.symmetric,
          scheme.sparsity,
          scheme.block_size,
          scheme.input_group_size};
}

absl::StatusOr<Scheme> ResolveScheme(const SchemeSpec& spec, int64_t n, int64_t k) {
  ABSL_ASSIGN_OR_RETURN(const Preset preset, ParsePreset(spec.name));
  const PresetInfo& info = InfoOf(preset);
  ABSL_RETURN_IF_ERROR(CheckShape(preset, n, k));
  ABSL_ASSIGN_OR_RETURN(const int group_size, ResolveGroupSize(info, spec.group_size, k));
  ABSL_ASSIGN_OR_RETURN(const int block_size, ResolveSparsity(info, spec, n, k));
  const bool symmetric = spec.symmetric.value_or(true);
  if (!symmetric && (!info.may_be_asymmetric || spec.sparsity != Sparsity::kDense)) {
    return InvalidArgument("scheme.symmetric is false, but ",
                           info.may_be_asymmetric ? "sparse " : "", info.name,
                           " has no zero points; leave it out, or use dense w4a16");
  }
  const int spans = preset == Preset::kMxfp4afp8 ? kFp8BlockSize : 0;
  if (spec.input_group_size != 0 && spec.input_group_size != spans) {
    return InvalidArgument("scheme.input_group_size is ", spec.input_group_size, ", which ",
                           info.name, " does not have; leave it out, or use ", kFp8BlockSize,
                           " with mxfp4afp8");
  }
  return Scheme{preset,        group_size, symmetric,
                spec.sparsity, block_size, static_cast<int>(spec.input_group_size)};
}

}  // namespace quantd

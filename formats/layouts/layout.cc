#include "formats/layouts/layout.h"

#include <algorithm>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_join.h"
#include "formats/experts.h"
#include "formats/layouts/codec.h"
#include "formats/layouts/source.h"
#include "formats/placement.h"
#include "formats/status.h"
#include "formats/validate.h"

namespace quantd {
namespace {

using layouts::Codec;

const std::vector<Codec>& Codecs() {
  static const absl::NoDestructor<std::vector<Codec>> codecs([] {
    std::vector<Codec> all;
    for (const auto family :
         {layouts::AwqAndGptqCodecs, layouts::CompressedTensorsCodecs, layouts::MarlinCodecs,
          layouts::FastDeployCodecs, layouts::Nvfp4Codecs, layouts::SparseCodecs,
          layouts::Fp8Codecs, layouts::Mxfp4Codecs}) {
      std::ranges::move(family(), std::back_inserter(all));
    }
    return all;
  }());
  return *codecs;
}

template <typename Predicate>
std::vector<std::string_view> NamesWhere(const Predicate& matches) {
  std::vector<std::string_view> names;
  for (const Codec& codec : Codecs()) {
    if (matches(codec)) names.push_back(codec.name);
  }
  return names;
}

absl::StatusOr<const Codec*> FindCodec(std::string_view layout) {
  const auto found = std::ranges::find(Codecs(), layout, &Codec::name);
  if (found != Codecs().end()) return &*found;
  return InvalidArgument("layout is ", Quoted(layout), "; use one of ",
                         absl::StrJoin(NamesWhere([](const Codec&) { return true; }), ", "));
}

absl::StatusOr<Quantized> FitTo(const Codec& codec, const Quantized& matrix,
                                std::vector<std::string>& notes) {
  if (const layouts::Capacity* capacity = codec.CapacityFor(matrix.scheme.preset)) {
    return layouts::Fit(*capacity, matrix, notes);
  }
  return InvalidArgument(
      "it is for ", absl::StrJoin(codec.holds, " and ", [](std::string* out, const auto& capacity) {
        *out += Name(capacity.preset);
      }));
}

std::string Advice(const Quantized& matrix) {
  const std::vector<std::string_view> names = NamesWhere([&](const Codec& codec) {
    std::vector<std::string> notes;
    return FitTo(codec, matrix, notes).ok();
  });
  if (names.empty()) return "no layout holds this matrix, so keep it in the plain form";
  return absl::StrCat("use ", absl::StrJoin(names, " or "));
}

// Equal matrices get equal plain forms, unless the caller asks to keep the zero points.
absl::Status MakeCanonical(Quantized& matrix, std::optional<bool> symmetric) {
  matrix.scheme.symmetric = !matrix.zeros && !matrix.offsets;
  if (symmetric.value_or(true)) layouts::DropNeutralZeros(matrix);
  layouts::DropNeutralGroupIndex(matrix);
  if (symmetric.value_or(matrix.scheme.symmetric) == matrix.scheme.symmetric) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "scheme.symmetric is ",
      matrix.scheme.symmetric ? "false, but the tensors have no" : "true, but the tensors have",
      " zero points; correct it or leave it out");
}

absl::Status InExpert(int64_t expert, const absl::Status& status) {
  return status.ok() ? status
                     : absl::Status(status.code(),
                                    absl::StrCat(status.message(), " (in expert ", expert, ")"));
}

absl::StatusOr<Packed> PackExperts(const Quantized& matrix, std::string_view layout) {
  const PlacementScope scratch(nullptr);
  Packed packed;
  std::map<std::string, std::vector<Tensor>> entries;
  for (int64_t expert = 0; expert < matrix.experts; ++expert) {
    absl::StatusOr<Packed> own = Pack(ExpertOf(matrix, expert), layout);
    ABSL_RETURN_IF_ERROR(InExpert(expert, own.status()));
    if (packed.notes.empty()) packed.notes = std::move(own->notes);
    for (const auto& [name, tensor] : own->tensors) entries[name].push_back(tensor);
  }
  for (auto& [name, tensors] : entries) {
    const auto is_like_first = [&first = tensors.front()](const Tensor& tensor) {
      return tensor.dtype() == first.dtype() && tensor.shape() == first.shape();
    };
    if (std::ssize(tensors) != matrix.experts || !std::ranges::all_of(tensors, is_like_first)) {
      return InvalidArgument("layout ", layout, " gives the experts unlike tensors ", Quoted(name),
                             "; pack each expert on its own");
    }
    ABSL_ASSIGN_OR_RETURN(packed.tensors[name], StackEntries(std::exchange(tensors, {})));
  }
  return packed;
}

// A single number, or an empty tensor, holds for all experts.
absl::StatusOr<TensorMap> TensorsOfExpert(const TensorMap& tensors, const Shape& shape,
                                          int64_t expert) {
  TensorMap own;
  for (const auto& [name, tensor] : tensors) {
    const bool has_axis = tensor.rank() > 0 && tensor.dim(0) == shape[0];
    if (!has_axis && tensor.size() > 1) {
      return InvalidArgument("tensors[", Quoted(name), "] is ", tensor.Describe(),
                             ", but shape is ", ShapeText(shape),
                             "; give every tensor a leading axis of ", shape[0], " experts");
    }
    own[name] = has_axis ? EntryOf(tensor, expert) : tensor;
  }
  return own;
}

absl::StatusOr<Unpacked> UnpackExperts(const TensorMap& tensors, std::string_view layout,
                                       const Shape& shape, const SchemeSpec& scheme) {
  ABSL_RETURN_IF_ERROR(CheckExpertShape(shape));
  const PlacementScope scratch(nullptr);
  Unpacked unpacked;
  std::vector<Quantized> experts;
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    ABSL_ASSIGN_OR_RETURN(const TensorMap own, TensorsOfExpert(tensors, shape, expert));
    absl::StatusOr<Unpacked> one = Unpack(own, layout, {shape[1], shape[2]}, scheme);
    ABSL_RETURN_IF_ERROR(InExpert(expert, one.status()));
    if (unpacked.notes.empty()) unpacked.notes = std::move(one->notes);
    experts.push_back(std::move(one->matrix));
  }
  if (ShareInputScale(experts)) {
    unpacked.notes.emplace_back("the experts share one input_scale, so the widest was taken");
  }
  ABSL_ASSIGN_OR_RETURN(unpacked.matrix, StackExperts(experts));
  return unpacked;
}

}  // namespace

absl::StatusOr<Packed> Pack(const Quantized& matrix, std::string_view layout) {
  ABSL_ASSIGN_OR_RETURN(const Codec* codec, FindCodec(layout));
  if (matrix.experts > 0) return PackExperts(matrix, layout);
  Packed packed;
  const absl::StatusOr<Quantized> fitted = FitTo(*codec, matrix, packed.notes);
  if (absl::IsInvalidArgument(fitted.status())) {
    return InvalidArgument("layout ", layout, " cannot hold this ", Describe(matrix.scheme),
                           " matrix: ", fitted.status().message(), "; ", Advice(matrix));
  }
  ABSL_RETURN_IF_ERROR(fitted.status());
  ABSL_RETURN_IF_ERROR(codec->pack(*fitted, packed.tensors));
  return packed;
}

absl::StatusOr<Unpacked> Unpack(const TensorMap& tensors, std::string_view layout,
                                const Shape& shape, const SchemeSpec& scheme) {
  ABSL_ASSIGN_OR_RETURN(const Codec* codec, FindCodec(layout));
  ABSL_RETURN_IF_ERROR(ByteSize(DType::kFloat32, shape).status());
  if (shape.size() == 3) return UnpackExperts(tensors, layout, shape, scheme);
  if (!shape.empty() && shape.size() != 2) {
    return InvalidArgument("shape is ", ShapeText(shape),
                           "; give [N, K] or [E, N, K], or leave it out");
  }
  layouts::Source source(*codec, tensors, shape, scheme);
  ABSL_ASSIGN_OR_RETURN(Quantized matrix, codec->unpack(source));
  ABSL_RETURN_IF_ERROR(MakeCanonical(matrix, scheme.symmetric));
  ABSL_RETURN_IF_ERROR(
      Prefixed("tensors unpack to a matrix that is not valid: ", Validate(matrix)));
  return Unpacked{std::move(matrix), source.Notes()};
}

std::vector<std::string_view> LayoutsOf(Preset preset) {
  return NamesWhere([&](const Codec& codec) { return codec.CapacityFor(preset) != nullptr; });
}

const layouts::Capacity* CapacityOf(std::string_view layout, Preset preset) {
  const absl::StatusOr<const Codec*> codec = FindCodec(layout);
  return codec.ok() ? (*codec)->CapacityFor(preset) : nullptr;
}

}  // namespace quantd

#include "formats/layouts/source.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd::layouts {
namespace {

constexpr size_t kMaxNamesListed = 16;

std::string Field(std::string_view name) { return absl::StrCat("tensors[\"", name, "\"]"); }

template <typename To, typename From>
absl::StatusOr<Tensor> Convert(const Tensor& tensor, DType dtype) {
  ABSL_ASSIGN_OR_RETURN(Tensor result, Tensor::Zeros(dtype, tensor.shape()));
  const From* from = tensor.data<From>();
  To* to = result.mutable_data<To>();
  ParallelFor(tensor.size(), /*cost_per_item=*/1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) to[i] = static_cast<To>(from[i]);
  });
  return result;
}

// Words are bit patterns, so both signed and unsigned 32-bit values are accepted.
absl::StatusOr<Tensor> NarrowWords(std::string_view name, const Tensor& tensor) {
  const auto* words = tensor.data<int64_t>();
  const std::optional<int64_t> wide = FindFirst(tensor.size(), 1, [words](int64_t i) {
    return words[i] < INT32_MIN || words[i] > int64_t{UINT32_MAX};
  });
  if (!wide) return Convert<int32_t, int64_t>(tensor, DType::kInt32);
  return InvalidArgument(Field(name), PositionText(tensor.shape(), *wide), " is ", words[*wide],
                         "; it must fit 32 bits");
}

Shape Squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

bool Source::Has(std::string_view name) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return false;
  if (found->second.size() == 0) taken_.emplace(name);
  return found->second.size() > 0;
}

absl::Status Source::Mismatch(std::string_view name, std::string_view needed) const {
  const auto found = tensors_.find(name);
  return InvalidArgument(Field(name), " is ",
                         found == tensors_.end() ? "missing" : found->second.Describe(),
                         ", but layout ", codec_.name, " needs ", needed);
}

absl::StatusOr<Tensor> Source::Peek(std::string_view name, int rank) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return Mismatch(name, "it");
  const Tensor& tensor = found->second;
  if (rank == 2 && (tensor.rank() != 2 || tensor.size() == 0)) {
    return Mismatch(name, "a matrix that is not empty");
  }
  if (rank >= 0 && tensor.rank() != rank) return Mismatch(name, absl::StrCat(rank, " extents"));
  return tensor;
}

absl::StatusOr<Tensor> Source::Take(std::string_view name, DTypes dtypes) {
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Peek(name));
  taken_.emplace(name);
  const auto wanted = [&](DType dtype) { return std::ranges::count(dtypes, dtype) > 0; };
  if (wanted(tensor.dtype())) return tensor;
  if (tensor.dtype() == DType::kInt64 && wanted(DType::kInt32)) return NarrowWords(name, tensor);
  if (tensor.dtype() == DType::kInt32 && wanted(DType::kInt64)) {
    return Convert<int64_t, int32_t>(tensor, DType::kInt64);
  }
  return Mismatch(name, absl::StrJoin(dtypes, " or ",
                                      [](std::string* out, DType dtype) { *out += Name(dtype); }));
}

absl::StatusOr<Tensor> Source::Take(std::string_view name, DTypes dtypes, const Shape& shape) {
  ABSL_ASSIGN_OR_RETURN(const Tensor tensor, Take(name, dtypes));
  const bool flat =
      tensor.rank() == 1 && ByteSize(tensor.dtype(), shape).value_or(-1) == tensor.size_bytes();
  if (flat || Squeezed(tensor.shape()) == Squeezed(shape)) return tensor.Reshaped(shape);
  return Mismatch(name, absl::StrCat("the shape ", ShapeText(shape), " for this matrix"));
}

absl::StatusOr<Tensor> Source::Take(const Arrangement& arrangement) {
  ABSL_ASSIGN_OR_RETURN(const Tensor packed,
                        Take(arrangement.name, {arrangement.dtype}, arrangement.shape));
  return Gather(arrangement, packed);
}

absl::StatusOr<Tensor> Source::TakeByGroup(std::string_view name, const Quantized& matrix,
                                           int64_t (*order)(int64_t)) {
  ABSL_ASSIGN_OR_RETURN(const Tensor scales, Take(name, kWideFloats));
  return Take(ByGroup(name, scales.dtype(), matrix, order));
}

absl::StatusOr<TensorScale> Source::TakeScale(std::string_view name, bool divides) {
  ABSL_ASSIGN_OR_RETURN(const Tensor tensor, Take(name, kWideFloats, {1}));
  return TensorScale{tensor.FloatAt(0), divides};
}

absl::StatusOr<Preset> Source::PresetOfWords(std::string_view name, int64_t words,
                                             int64_t codes) const {
  const bool has_eight = codec_.CapacityFor(Preset::kW8a16) != nullptr;
  const bool eight = has_eight && words == CeilDiv(codes, 4);
  // Up to four codes fill one word at either width.
  if (eight && hint_.name == Name(Preset::kW8a16)) return Preset::kW8a16;
  if (words == CeilDiv(codes, 8)) return Preset::kW4a16;
  if (eight) return Preset::kW8a16;
  for (const int bits : {8, 2, 3}) {
    if (words != CeilDiv(codes * bits, 32)) continue;
    return InvalidArgument(Field(name), " is that of ", bits, "-bit weights; quantd reads layout ",
                           codec_.name, " with ", has_eight ? "4 or 8" : "4", " bits only");
  }
  return Mismatch(name, absl::StrCat(CeilDiv(codes, 8), " columns to go with the other tensors; ",
                                     "check that they are in this layout"));
}

absl::StatusOr<int64_t> Source::InferGroupSize(const Capacity& capacity, int64_t k,
                                               int64_t groups) {
  const std::vector<int>& sizes = InfoOf(capacity.preset).group_sizes;
  if (sizes.size() == 1) return sizes.front();
  if (groups == 1) return kPerChannel;
  // Sizes are powers of two, so at most one of them gives this many groups.
  for (const int size : sizes) {
    if (size == kPerChannel || CeilDiv(k, size) != groups) continue;
    if (k % size == 0) return size;
    if (!capacity.short_group) break;
    if (hint_.group_size == 0 && !Has("g_idx")) {
      Note(absl::StrCat("the group size was taken to be ", size, ", with a short last group"));
    }
    return size;
  }
  const bool even = groups > 0 && k % groups == 0;
  return InvalidArgument("tensors have ", groups, " scales for each row of K = ", k,
                         even ? absl::StrCat(", a group size of ", k / groups) : "", ", but ",
                         Name(capacity.preset), " has the group sizes ", absl::StrJoin(sizes, ", "),
                         " (-1 is per channel)");
}

absl::Status Source::CheckHint(const Quantized& matrix) const {
  const Scheme& scheme = matrix.scheme;
  const auto differs = [&](std::string_view field, const auto& value) {
    return InvalidArgument("scheme.", field, " is ", value, ", but the tensors hold ",
                           Describe(scheme), "; correct it or leave it out");
  };
  if (!hint_.name.empty() && hint_.name != Name(scheme.preset)) {
    return differs("name", Quoted(hint_.name));
  }
  const bool whole_row = scheme.group_size == kPerChannel && hint_.group_size >= matrix.k;
  if (hint_.group_size != 0 && hint_.group_size != scheme.group_size && !whole_row) {
    return differs("group_size", hint_.group_size);
  }
  if (hint_.sparsity != Sparsity::kDense && hint_.sparsity != scheme.sparsity) {
    return differs("sparsity", Name(hint_.sparsity));
  }
  if (hint_.block_size != 0 && hint_.block_size != scheme.block_size) {
    return differs("block_size", hint_.block_size);
  }
  return absl::OkStatus();
}

absl::Status Source::CheckShape(const Capacity& capacity, int64_t n, int64_t k) const {
  if (!shape_.empty() && shape_ != Shape{n, k}) {
    return InvalidArgument("shape is ", ShapeText(shape_), ", but the tensors hold ",
                           ShapeText({{n, k}}), " as [N, K]; correct it or leave it out");
  }
  ABSL_RETURN_IF_ERROR(ByteSize(DType::kFloat32, {{n, k}}).status());
  return Prefixed(absl::StrCat("tensors cannot be in layout ", codec_.name, ": "),
                  CheckMultiples(capacity, n, k));
}

absl::StatusOr<Quantized> Source::Resolve(const SchemeSpec& spec, int64_t n, int64_t k) const {
  Quantized matrix{.n = n, .k = k};
  ABSL_ASSIGN_OR_RETURN(matrix.scheme, ResolveScheme(spec, n, k));
  ABSL_RETURN_IF_ERROR(CheckHint(matrix));
  return matrix;
}

absl::StatusOr<Quantized> Source::Start(Preset preset, int64_t n, int64_t k, int64_t groups,
                                        int block_size) {
  const Capacity& capacity = *codec_.CapacityFor(preset);
  ABSL_RETURN_IF_ERROR(CheckShape(capacity, n, k));
  SchemeSpec spec{.name = std::string(Name(preset)),
                  .sparsity = capacity.sparsity,
                  .block_size = block_size,
                  .input_group_size = hint_.input_group_size};
  ABSL_ASSIGN_OR_RETURN(spec.group_size, InferGroupSize(capacity, k, groups));
  return Resolve(spec, n, k);
}

absl::StatusOr<Quantized> Source::StartWithGroupSize(Preset preset, int64_t n, int64_t k,
                                                     int64_t group_size) {
  ABSL_RETURN_IF_ERROR(CheckShape(*codec_.CapacityFor(preset), n, k));
  return Resolve({std::string(Name(preset)), group_size}, n, k);
}

std::vector<std::string> Source::Notes() const {
  std::vector<std::string> listed;
  size_t unused = 0;
  for (const auto& [name, tensor] : tensors_) {
    if (!taken_.contains(name) && ++unused <= kMaxNamesListed) listed.push_back(Quoted(name));
  }
  std::vector<std::string> notes = notes_;
  if (unused > listed.size())
    listed.push_back(absl::StrCat("and ", unused - listed.size(), " more"));
  if (unused > 0) {
    notes.push_back(absl::StrCat("layout ", codec_.name, " does not use the tensors ",
                                 absl::StrJoin(listed, ", ")));
  }
  return notes;
}

}  // namespace quantd::layouts

#pragma once

#include <cstdint>
#include <initializer_list>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/layouts/codec.h"

namespace quantd::layouts {

using DTypes = std::initializer_list<DType>;
inline constexpr DTypes kWideFloats = {DType::kFloat16, DType::kBFloat16, DType::kFloat32};

// The untrusted input of one Unpack. A codec reads the matrix's extents from a tensor or two, calls
// Start, and then takes each tensor at the shape that those extents imply. No size is believed
// before a tensor of that size has been seen.
class Source {
 public:
  Source(const Codec& codec, const TensorMap& tensors, const Shape& shape, const SchemeSpec& hint)
      : codec_(codec), tensors_(tensors), shape_(shape), hint_(hint) {}

  // What the caller said. The shape is empty or has two extents.
  const Shape& shape() const { return shape_; }
  const SchemeSpec& hint() const { return hint_; }

  // Whether an optional tensor is there. Other tools pass an empty one for none.
  bool Has(std::string_view name);

  // A tensor of one of `dtypes`. Where int32 or int64 is asked for, the other is converted.
  absl::StatusOr<Tensor> Take(std::string_view name, DTypes dtypes);
  // The same with `shape`, in which it may also come flat, or with extents of 1 added or left out.
  absl::StatusOr<Tensor> Take(std::string_view name, DTypes dtypes, const Shape& shape);
  // The same in the plain form.
  absl::StatusOr<Tensor> Take(const Arrangement& arrangement);
  // The scales of `matrix` from ByGroup's arrangement, in whichever wide float type they have.
  absl::StatusOr<Tensor> TakeByGroup(std::string_view name, const Quantized& matrix,
                                     int64_t (*order)(int64_t) = nullptr);
  // One float.
  absl::StatusOr<TensorScale> TakeScale(std::string_view name, bool divides);

  // A tensor as it came, to read its type and extents. It has `rank` extents and, if it is a
  // matrix, is not empty.
  absl::StatusOr<Tensor> Peek(std::string_view name, int rank = -1) const;

  // w4a16 or w8a16: whichever has `codes` codes in a row of `words` int32 of tensor `name`.
  absl::StatusOr<Preset> PresetOfWords(std::string_view name, int64_t words, int64_t codes) const;

  // mxfp4afp8 if the caller said so, and otherwise mxfp4. Their tensors are the same.
  Preset Mxfp4Preset() const {
    return hint_.name == Name(Preset::kMxfp4afp8) ? Preset::kMxfp4afp8 : Preset::kMxfp4;
  }

  // A matrix without tensors, checked against the layout's limits and what the caller said.
  // `groups` is the number of scales to a row.
  absl::StatusOr<Quantized> Start(Preset preset, int64_t n, int64_t k, int64_t groups,
                                  int block_size = 0);
  // The same for a codec that has worked out the group size itself.
  absl::StatusOr<Quantized> StartWithGroupSize(Preset preset, int64_t n, int64_t k,
                                               int64_t group_size);

  void Note(std::string note) { notes_.push_back(std::move(note)); }
  // With one on the tensors that were never taken.
  std::vector<std::string> Notes() const;

 private:
  absl::Status Mismatch(std::string_view name, std::string_view needed) const;
  absl::StatusOr<int64_t> InferGroupSize(const Capacity& capacity, int64_t k, int64_t groups);
  absl::Status CheckShape(const Capacity& capacity, int64_t n, int64_t k) const;
  absl::StatusOr<Quantized> Resolve(const SchemeSpec& spec, int64_t n, int64_t k) const;
  absl::Status CheckHint(const Quantized& matrix) const;

  const Codec& codec_;
  const TensorMap& tensors_;
  const Shape& shape_;
  const SchemeSpec& hint_;
  std::set<std::string, std::less<>> taken_;
  std::vector<std::string> notes_;
};

}  // namespace quantd::layouts

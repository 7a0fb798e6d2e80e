// Recognising the layers of a checkpoint that are quantized already.

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/checkpoint.h"
#include "client/cpp/types.h"

namespace quantd::checkpoint {

// What a quantized matrix is, without its numbers.
struct Form {
  Scheme scheme;
  int64_t n = 0;
  int64_t k = 0;
  bool act_order = false;
  bool static_input = false;
  DType float_type = DType::kFloat32;
};
Form FormOf(const Quantized& matrix);
// Such as "w4a16 g128 act-order".
std::string Describe(const Form& form);

struct StoredLayer {
  std::string name;
  std::string layout;
  std::map<std::string, std::string> tensors;  // From the layout's names to the checkpoint's.
  std::string codes;                           // The one of the latter that holds the codes.
  int64_t experts = 0;                         // Above 0 if each tensor has an axis for them.
  int64_t size_bytes = 0;
  client::UnpackOptions options;
  Form form;  // Of the first layer whose tensors have the same types and shapes.

  int64_t matrix_count() const { return experts > 0 ? experts : 1; }
  std::string MatrixName(int64_t expert) const;
};

struct Contents {
  std::vector<StoredLayer> layers;  // In natural order,
  std::vector<std::string> plain;   // and so are all other tensors.
  std::vector<std::string> notes;
  // Fails if one of `plain` is quantized in a way that is not understood.
  absl::Status complete;
};

// Whether it has a quantization config or a quantized layer.
bool IsQuantized(const Checkpoint& checkpoint);

// The layout is `layout` if that is not empty; or else that of the config, that of the metadata, or
// the one that the tensors show. It unpacks one layer of each kind, so what it accepts can be read.
absl::StatusOr<Contents> Recognize(const Checkpoint& checkpoint, std::string_view layout);

// The tensors of one matrix, for Unpack.
absl::StatusOr<TensorMap> ReadTensors(const Checkpoint& checkpoint, const StoredLayer& layer,
                                      int64_t expert);

}  // namespace quantd::checkpoint

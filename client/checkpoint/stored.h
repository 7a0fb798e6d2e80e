// Recognising the layers of a checkpoint that are quantized already.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/checkpoint.h"
#include "client/checkpoint/form.h"
#include "client/cpp/types.h"

namespace quantd::checkpoint {

struct StoredLayer {
  std::string name;
  std::string layout;
  std::string codec;                           // The layout in whose names `tensors` are.
  std::map<std::string, std::string> tensors;  // From the codec's names to the checkpoint's.
  std::string codes;                           // The one of the latter that holds the codes.
  std::string float_name;                      // Of the tensor that it was made from.
  int64_t experts = 0;                         // Above 0 if its tensors have an axis for them.
  bool transposed = false;                     // Each expert's tensors are, if so.
  int byte_bits = 0;                           // As in Declared, if its codes have a byte each.
  bool act_order = false;                      // As the config says.
  std::string input_divisors;                  // A plain tensor by which its inputs are divided.
  std::optional<int> e4m3_inputs;              // As in Declared, should it be MXFP4.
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
  // Fails if one of `plain` is quantized, or changes a layer, in a way that is not understood.
  absl::Status complete;
};

// Refuses, by its name, a quantized format that quantd does not read.
absl::Status CheckFormatIsRead(const Checkpoint& checkpoint);

// Whether it has a quantization config or a quantized layer.
bool IsQuantized(const Checkpoint& checkpoint);

// The layout is `layout` if that is not empty; or else that of the config, that of the metadata, or
// the one that the tensors show. It unpacks one layer of each kind, so what it accepts can be read.
absl::StatusOr<Contents> Recognize(const Checkpoint& checkpoint, std::string_view layout);

// The same, but fails unless there are quantized layers and all is understood.
absl::StatusOr<Contents> RecognizeWhole(const Checkpoint& checkpoint, std::string_view layout);

// One matrix of a layer.
absl::StatusOr<Unpacked> ReadMatrix(const Checkpoint& checkpoint, const StoredLayer& layer,
                                    int64_t expert);

// Refuses a layer that has `input_divisors`, for a command that cannot keep them.
absl::Status CheckNoDivisors(const StoredLayer& layer);

}  // namespace quantd::checkpoint

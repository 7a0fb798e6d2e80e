#include "client/checkpoint/quantize.h"

#include <utility>

#include "formats/status.h"

namespace quantd::checkpoint {

absl::StatusOr<Outcome> QuantizeTensor(const client::Client& client,
                                       const SafetensorsReader& source, const Step& step,
                                       const std::string& layout, SafetensorsWriter& target) {
  ABSL_ASSIGN_OR_RETURN(Tensor weights, source.Read(step.name));
  ABSL_ASSIGN_OR_RETURN(const client::QuantizeReply quantized,
                        client.Quantize({std::move(weights)}, step.options));
  const Quantized& matrix = quantized.matrices.at(0);
  ABSL_ASSIGN_OR_RETURN(client::PackReply packed, client.Pack(matrix, layout));
  Outcome outcome{
      .scheme = matrix.scheme, .loss = quantized.losses.at(0), .notes = std::move(packed.notes)};
  for (const auto& [name, tensor] : packed.tensors) {
    ABSL_RETURN_IF_ERROR(target.Add(absl::StrCat(LayerPrefix(step.name), name), tensor));
    outcome.size_bytes += tensor.size_bytes();
  }
  return outcome;
}

}  // namespace quantd::checkpoint

// The weights that `quantctl put` makes of a checkpoint.

#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "client/checkpoint/experts.h"
#include "client/cli/commands.h"

namespace quantd::cli {

// A weight to make.
struct Upload {
  std::string name;
  std::vector<std::string> tensors;  // Those that hold its weights.
  std::string bias;                  // The tensor that holds it, if there is such a one,
  int64_t expert = -1;               // and its row there if it holds those of all experts.
  // One of these reads it,
  std::function<absl::StatusOr<Tensor>()> read_floats;
  std::function<absl::StatusOr<Unpacked>()> read_stored;
  checkpoint::ExpertMatrix as_expert;
  // or else it is all these matrices of a block's experts.
  checkpoint::Projection projection;
  std::vector<std::vector<Upload>> members;
};

// Quantizes it if it is in floats. `source` is null for a .npy file.
absl::StatusOr<client::PutReply> Send(const client::Client& client,
                                      const checkpoint::Checkpoint* source, const Upload& upload,
                                      const client::QuantizeOptions& quantize,
                                      client::WeightOptions options);

// `source` must outlive them.
absl::StatusOr<std::vector<Upload>> UploadsOf(const checkpoint::Checkpoint& source,
                                              const PutArguments& arguments,
                                              std::vector<std::string>& notes);

}  // namespace quantd::cli

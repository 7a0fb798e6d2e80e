// The commands of quantctl. Each writes its report to stdout.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/cpp/client.h"

namespace quantd::cli {

absl::Status Info(const client::Client& client);
absl::Status List(const client::Client& client);
// Each of `weights` is an id or a name.
absl::Status Remove(const client::Client& client, const std::vector<std::string>& weights);

struct PutArguments {
  std::string source;
  std::vector<std::string> tensors;  // Empty for the weights of all linear layers.
  std::optional<std::string> name;
  client::QuantizeOptions options;
};
absl::Status Put(const client::Client& client, const PutArguments& arguments);

struct GemmArguments {
  std::string weight;
  std::string input;
  std::string tensor;  // May be empty if the input holds only one.
  std::string output;  // Empty to print y.
  bool force = false;
  client::GemmOptions options;
};
absl::Status Gemm(const client::Client& client, const GemmArguments& arguments);

struct QuantizeArguments {
  std::string source;
  std::string target;
  std::string layout;
  bool force = false;
  client::QuantizeOptions options;
};
// Starts a private daemon if `server` is empty, once the arguments have proved sound.
absl::Status Quantize(const std::string& server, const client::ClientOptions& options,
                      const QuantizeArguments& arguments);

// Refuses to write `target` over a directory, over `source`, or without `force` over anything.
absl::Status CheckTarget(const std::string& target, const std::string& source, bool force);

}  // namespace quantd::cli

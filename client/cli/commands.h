// The commands of quantctl. Each writes its report to stdout.

#pragma once

#include <optional>
#include <string>
#include <utility>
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

struct BenchArguments {
  std::string weight;  // Empty for a random one, which the next two describe.
  std::pair<int64_t, int64_t> shape = {4096, 4096};
  client::QuantizeOptions options = {.scheme = {.name = "w4a16"}};
  int64_t rows = 1;
  int top_k = 0;
  std::vector<int> concurrency;
  std::vector<double> rates;
  double seconds = 2;
  bool json = false;
};
absl::Status Bench(const client::Client& client, const BenchArguments& arguments);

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

// `key` is an id or a name.
absl::StatusOr<client::Weight> FindWeight(const client::Client& client, const std::string& key);

// Refuses to write `target` over a directory, over `source`, or without `force` over anything.
absl::Status CheckTarget(const std::string& target, const std::string& source, bool force);

}  // namespace quantd::cli

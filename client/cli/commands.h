// The commands of quantctl. Each writes its report to stdout.

#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "client/checkpoint/rewrite.h"
#include "client/cli/table.h"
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
  std::string prefix;
  bool force = false;
  bool keep_existing = false;
  bool json = false;
  bool join_experts = false;
  client::QuantizeOptions options;  // Without a scheme, the layers are quantized already,
  std::string from;                 // in this layout if it is not to be recognised.
};
absl::Status Put(const client::Client& client, const PutArguments& arguments);

struct GemmArguments {
  std::string weight;
  std::vector<std::string> more_weights;  // Whose rows top-k ranks after those of the first.
  std::string input;
  std::string tensor;      // May be empty if the input holds only one.
  std::string expert_ids;  // These two are empty, or name further tensors of the input.
  std::string mask;
  std::string output;  // Empty to print y.
  bool force = false;
  int top_k = 0;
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

// What a model is run on, and where.
struct DataArguments {
  std::string data;
  int samples = 0;
  int length = 0;
  std::string device;
};

// Of the three commands below; each reads those that it has flags for.
struct RewriteArguments {
  std::string source;
  checkpoint::RewriteOptions options;
  bool json = false;
  checkpoint::Request request;
  std::string statistics;
  DataArguments calibration = {.samples = 128, .length = 2048};  // No device means any GPU.
  std::string from;
  std::optional<DType> dtype;
};
// Convert needs no daemon. Without a server the others start a private one, once the arguments
// have proved sound.
absl::Status Quantize(const RewriteArguments& arguments);
absl::Status Convert(const RewriteArguments& arguments);
absl::Status Dequantize(const RewriteArguments& arguments);

struct InspectArguments {
  std::string source;
  std::string from;
  bool json = false;
};
absl::Status Inspect(const InspectArguments& arguments);

struct EvaluateArguments {
  std::string source;
  std::string target;
  // No data means a short text of our own.
  DataArguments run = {.samples = 16, .length = 512, .device = "cpu"};
  bool json = false;
};
// Becomes the Python process that does it, and so returns only a failure.
absl::Status Evaluate(const EvaluateArguments& arguments);

// `key` is an id or a name.
absl::StatusOr<client::Weight> FindWeight(const client::Client& client, const std::string& key);

// A table of weights, whose last column is the caller's.
Table WeightTable(const std::string& last_title);
void AddWeight(Table& table, const client::Weight& weight, const std::string& last_cell);

}  // namespace quantd::cli

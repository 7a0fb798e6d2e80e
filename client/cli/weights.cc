// ls, rm and gemm.

#include <algorithm>
#include <chrono>
#include <iostream>
#include <set>
#include <tuple>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "client/checkpoint/destination.h"
#include "client/cli/commands.h"
#include "client/cli/npy.h"
#include "client/cli/table.h"
#include "formats/byte_text.h"
#include "formats/experts.h"
#include "formats/safetensors.h"
#include "formats/status.h"

namespace quantd::cli {
namespace {

using client::Weight;
using client::WeightRef;

absl::Status NoSuchWeight(const std::string& key) {
  return absl::NotFoundError(
      absl::StrCat("no weight has the name or id ", Quoted(key), "; `quantctl ls` lists them"));
}

// As FindWeight, but also for a weight whose file cannot be read.
absl::StatusOr<WeightRef> FindToDelete(const client::Client& client, const std::string& key) {
  for (const WeightRef& ref : {WeightRef::ById(key), WeightRef::ByName(key)}) {
    const absl::StatusOr<Weight> weight = client.Get(ref);
    if (weight.ok()) return WeightRef(*weight);
    if (client::IsUnreadable(weight.status())) return ref;
    if (!absl::IsNotFound(weight.status())) return weight.status();
  }
  return NoSuchWeight(key);
}

// Returns x, and puts the other tensors that the arguments name in `options`.
absl::StatusOr<Tensor> ReadInput(const GemmArguments& arguments, client::GemmOptions& options) {
  if (IsNpy(arguments.input)) {
    for (const auto& [flag, name] :
         {std::pair("--tensor", &arguments.tensor),
          std::pair("--expert-ids", &arguments.expert_ids), std::pair("--mask", &arguments.mask)}) {
      if (name->empty()) continue;
      return InvalidArgument(flag, " is ", Quoted(*name),
                             ", but a .npy file holds one array without a name; leave it out, or "
                             "use a .safetensors file");
    }
    return ReadNpy(arguments.input);
  }
  ABSL_ASSIGN_OR_RETURN(const auto input, SafetensorsReader::Open(arguments.input));
  if (!arguments.expert_ids.empty()) {
    ABSL_ASSIGN_OR_RETURN(options.expert_ids, input.Read(arguments.expert_ids));
  }
  if (!arguments.mask.empty()) {
    ABSL_ASSIGN_OR_RETURN(options.mask, input.Read(arguments.mask));
  }
  if (arguments.tensor.empty() && input.entries().size() != 1) {
    return InvalidArgument(Quoted(arguments.input), " holds ", input.entries().size(),
                           " tensors; name x with --tensor");
  }
  return input.Read(arguments.tensor.empty() ? input.entries().begin()->first : arguments.tensor);
}

// Without --top-k, the reply has no indices.
absl::StatusOr<client::TopKReply> Multiply(const client::Client& client,
                                           const GemmArguments& arguments) {
  client::GemmOptions options = arguments.options;
  ABSL_ASSIGN_OR_RETURN(const Tensor x, ReadInput(arguments, options));
  ABSL_ASSIGN_OR_RETURN(const Weight weight, FindWeight(client, arguments.weight));
  if (arguments.top_k > 0) {
    std::vector<WeightRef> weights = {weight};
    for (const std::string& key : arguments.more_weights) {
      ABSL_ASSIGN_OR_RETURN(const Weight next, FindWeight(client, key));
      weights.emplace_back(next);
    }
    return client.TopK(x, weights, arguments.top_k, options);
  }
  ABSL_ASSIGN_OR_RETURN(const client::TensorReply y, client.Gemm(x, weight, options));
  return client::TopKReply{.values = y.tensor, .run = y.run};
}

// A line for each row of x.
void PrintBest(const client::TopKReply& best, int k) {
  for (int64_t i = 0; i < best.values.size(); ++i) {
    std::cout << absl::StrFormat("%d:%.5g%c", best.indices.data<int64_t>()[i],
                                 best.values.FloatAt(i), (i + 1) % k == 0 ? '\n' : ' ');
  }
}

// The first rows and columns.
void PrintCorner(const Tensor& y) {
  constexpr int64_t kShown = 8;
  const int64_t columns = y.shape().back();
  const int64_t rows = y.size() / columns;
  for (int64_t row = 0; row < std::min(rows, kShown); ++row) {
    for (int64_t column = 0; column < std::min(columns, kShown); ++column) {
      std::cout << absl::StrFormat(" %11.5g", y.FloatAt(row * columns + column));
    }
    std::cout << (columns > kShown ? "  ...\n" : "\n");
  }
  if (rows > kShown) std::cout << absl::StrFormat(" %11s\n", "...");
}

}  // namespace

Table WeightTable(const std::string& last_title) {
  return Table({"NAME", "ID", "SHAPE", "SCHEME", "BIAS", ">SIZE", "DEVICE", last_title});
}

void AddWeight(Table& table, const Weight& weight, const std::string& last_cell) {
  table.Add({weight.name.empty() ? "-" : weight.name, weight.id,
             ShapeText(WithExperts(weight.experts, {weight.n, weight.k})), Describe(weight.scheme),
             weight.has_bias ? "yes" : "no", ByteText(weight.size_bytes),
             absl::StrJoin(weight.devices, ","), last_cell});
}

absl::StatusOr<Weight> FindWeight(const client::Client& client, const std::string& key) {
  absl::StatusOr<Weight> weight = client.Get(WeightRef::ById(key));
  if (absl::IsNotFound(weight.status())) weight = client.Get(WeightRef::ByName(key));
  if (absl::IsNotFound(weight.status())) return NoSuchWeight(key);
  return weight;
}

absl::Status List(const client::Client& client) {
  ABSL_ASSIGN_OR_RETURN(std::vector<Weight> weights, client.List());
  std::ranges::sort(weights, {}, [](const Weight& w) { return std::tie(w.name, w.create_time); });
  Table table = WeightTable("CREATED");
  for (const Weight& weight : weights) {
    AddWeight(table, weight,
              absl::FormatTime("%Y-%m-%d %H:%M:%S", absl::FromChrono(weight.create_time),
                               absl::LocalTimeZone()));
  }
  std::cout << table;
  return absl::OkStatus();
}

absl::Status Remove(const client::Client& client, const std::vector<std::string>& weights) {
  // Looks all up first, so that a typo in one name deletes nothing.
  std::vector<WeightRef> found;
  std::set<std::string> keys;
  for (const std::string& key : weights) {
    ABSL_ASSIGN_OR_RETURN(const WeightRef weight, FindToDelete(client, key));
    if (keys.insert(weight.key()).second) found.push_back(weight);
  }
  for (const WeightRef& weight : found) {
    ABSL_RETURN_IF_ERROR(client.Delete(weight));
    std::cout << "Deleted " << Printable(weight.name().empty() ? weight.key() : weight.name())
              << '\n';
  }
  return absl::OkStatus();
}

absl::Status Gemm(const client::Client& client, const GemmArguments& arguments) {
  const bool saves = !arguments.output.empty();
  if (saves) {
    ABSL_RETURN_IF_ERROR(
        checkpoint::CheckFileTarget(arguments.output, arguments.input, arguments.force));
  }
  ABSL_ASSIGN_OR_RETURN(const client::TopKReply y, Multiply(client, arguments));

  const client::RunInfo& run = y.run;
  std::cout << "y is " << y.values.Describe() << ", from "
            << Printable(run.kernel.empty() ? "no kernel" : run.kernel) << " on "
            << Printable(run.device) << " in " << TimeText(run.total_seconds) << " (queue "
            << TimeText(run.queue_seconds) << ", copy in " << TimeText(run.copy_in_seconds)
            << ", kernel " << TimeText(run.kernel_seconds) << ", copy out "
            << TimeText(run.copy_out_seconds) << ")\n";
  if (!saves) {
    arguments.top_k > 0 ? PrintBest(y, arguments.top_k) : PrintCorner(y.values);
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(SafetensorsWriter output, SafetensorsWriter::Create(arguments.output));
  ABSL_RETURN_IF_ERROR(output.Add("y", y.values));
  if (arguments.top_k > 0) {
    ABSL_RETURN_IF_ERROR(output.Add("indices", y.indices));
  }
  return output.Commit();
}

}  // namespace quantd::cli

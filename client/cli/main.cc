// The arguments of quantctl.

#include <utf8_validity.h>

#include <CLI/CLI.hpp>
#include <exception>
#include <functional>
#include <iostream>
#include <string>
#include <vector>

#include "client/cli/commands.h"
#include "formats/status.h"

namespace quantd::cli {
namespace {

constexpr const char* kDefaultServer = "127.0.0.1:50051";
constexpr int kUsageStatus = 2;

// For what goes into a request, where text must be UTF-8.
std::string CheckText(const std::string& text) {
  return utf8_range::IsStructurallyValid(text) ? "" : "the text is not UTF-8";
}

// An option whose value is the Name of one of `choices`.
template <typename T, typename Target>
void AddChoice(CLI::App& command, const char* flag, const std::vector<T>& choices, Target& target,
               const char* help) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const T choice : choices) names.emplace_back(Name(choice));
  const auto set = [choices, &target](const std::string& name) {
    for (const T choice : choices) {
      if (name == Name(choice)) target = choice;
    }
  };
  command.add_option_function<std::string>(flag, set, help)->check(CLI::IsMember(names));
}

void AddSchemeOptions(CLI::App& command, client::QuantizeOptions& options) {
  SchemeSpec& scheme = options.scheme;
  command.add_option("--scheme", scheme.name, "Such as w4a16; `quantctl info` lists them")
      ->check(CheckText)
      ->required();
  command.add_option("--group-size", scheme.group_size,
                     "How many weights share a scale; -1 is per channel");
  command.add_flag_callback(
      "--asymmetric", [&scheme] { scheme.symmetric = false; }, "Give each group a zero point");
  command.add_option("--rule", options.rule, "Reproduce another tool's rounding, such as autoawq")
      ->check(CheckText);
  command.add_option("--method", options.method, "How hard to search: rtn")->check(CheckText);
  AddChoice<DType>(command, "--scale-dtype", {DType::kFloat16, DType::kBFloat16, DType::kFloat32},
                   options.scale_dtype, "The type of the scales, where the scheme leaves a choice");
  AddChoice<Sparsity>(command, "--sparsity", {Sparsity::kTwoOfFour, Sparsity::kBlock},
                      scheme.sparsity, "Prune to 2:4, or leave out the blocks that are zero");
  command.add_option("--block-size", scheme.block_size, "The side of a block: 16, 32, 64 or 128");
  command.add_option("--prune-share", options.prune_share,
                     "The share of the blocks to drop, smallest first: 0 to 1");
}

CLI::App* AddPut(CLI::App& app, PutArguments& arguments) {
  CLI::App* put = app.add_subcommand("put", "Quantize tensors into weights that the daemon keeps");
  put->add_option("SRC", arguments.source, "A .safetensors file")->required();
  put->add_option("TENSOR", arguments.tensors, "By default the weights of all linear layers");
  put->add_option("--name", arguments.name, "By default the tensor's, without .weight")
      ->check(CheckText);
  AddSchemeOptions(*put, arguments.options);
  return put;
}

CLI::App* AddGemm(CLI::App& app, GemmArguments& arguments) {
  CLI::App* gemm = app.add_subcommand("gemm", "Compute y = x * transpose(W) + bias");
  gemm->add_option("WEIGHT", arguments.weight, "A name or an id")->check(CheckText)->required();
  gemm->add_option("INPUT", arguments.input, "A .safetensors file with x")->required();
  gemm->add_option("--tensor", arguments.tensor, "Which is x, if the file holds several");
  gemm->add_option("-o,--output", arguments.output, "Save y in this .safetensors file");
  AddChoice<DType>(*gemm, "--out-dtype", {DType::kFloat16, DType::kBFloat16, DType::kFloat32},
                   arguments.options.out_dtype, "The type of y; by default that of x");
  gemm->add_flag("--force", arguments.force, "Replace the output if it exists");
  return gemm;
}

CLI::App* AddQuantize(CLI::App& app, QuantizeArguments& arguments) {
  CLI::App* quantize = app.add_subcommand("quantize", "Quantize the linear layers of a file");
  quantize->add_option("SRC", arguments.source, "A .safetensors file")->required();
  quantize->add_option("DST", arguments.target, "The .safetensors file to write")->required();
  AddSchemeOptions(*quantize, arguments.options);
  quantize->add_option("--layout", arguments.layout,
                       "Whose tensors to write; by default compressed_tensors, where it can");
  quantize->add_flag("--force", arguments.force, "Replace DST if it exists");
  return quantize;
}

int Main(int argc, char** argv) {
  CLI::App app("Quantizes checkpoints, and manages the weights of a quantd daemon.", "quantctl");
  app.set_version_flag("--version", "quantctl " QUANTD_VERSION);
  app.require_subcommand(1);
  app.fallthrough();
  std::string server;
  app.add_option("--server", server,
                 absl::StrCat("HOST:PORT or unix:PATH. Without it, quantize starts a private "
                              "daemon, and the other commands use ",
                              kDefaultServer))
      ->type_name("ADDRESS")
      ->envname("QUANTD_SERVER");

  absl::Status status;
  const auto with_client = [&](const std::function<absl::Status(const client::Client&)>& run) {
    return [&status, &server, run] {
      const auto client = client::Client::Connect(server.empty() ? kDefaultServer : server);
      status = client.ok() ? run(*client) : client.status();
    };
  };
  PutArguments put;
  std::vector<std::string> doomed;
  GemmArguments gemm;
  QuantizeArguments quantize;
  app.add_subcommand("info", "Describe the daemon")->callback(with_client(Info));
  AddPut(app, put)->callback(with_client([&](const auto& client) { return Put(client, put); }));
  app.add_subcommand("ls", "List the daemon's weights")->callback(with_client(List));
  app.add_subcommand("rm", "Delete weights")
      ->callback(with_client([&](const auto& client) { return Remove(client, doomed); }))
      ->add_option("WEIGHT", doomed, "Names or ids")
      ->check(CheckText)
      ->required();
  AddGemm(app, gemm)->callback(with_client([&](const auto& client) { return Gemm(client, gemm); }));
  AddQuantize(app, quantize)->callback([&] { status = Quantize(server, quantize); });

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }
  if (status.ok() && !std::cout.flush()) status = absl::InternalError("cannot write to stdout");
  if (!status.ok()) std::cerr << "quantctl: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace quantd::cli

int main(int argc, char** argv) {
  try {
    return quantd::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "quantctl: " << error.what() << '\n';
    return 1;
  }
}

// The arguments of quantctl.

#include <utf8_validity.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <functional>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "client/cli/commands.h"
#include "client/cli/store.h"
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

// CLI::Range lets NaN pass.
CLI::Validator Between(double least, double most) {
  return {[least, most](const std::string& text) {
            double value = 0;
            if (absl::SimpleAtod(text, &value) && value >= least && value <= most)
              return std::string();
            return absl::StrCat(Quoted(text), " is no number from ", least, " to ", most);
          },
          ""};
}

// Returns the option of the scheme itself.
CLI::Option* AddSchemeOptions(CLI::App& command, client::QuantizeOptions& options) {
  SchemeSpec& scheme = options.scheme;
  CLI::Option* name =
      command.add_option("--scheme", scheme.name, "Such as w4a16; `quantctl info` lists them")
          ->check(CheckText);
  command.add_option("--group-size", scheme.group_size,
                     "How many weights share a scale; -1 is per channel, and -2 per tensor");
  command.add_option("--input-group-size", scheme.input_group_size,
                     "For mxfp4afp8: 128 scales so many inputs together, and not a whole token");
  command.add_flag_callback(
      "--asymmetric", [&scheme] { scheme.symmetric = false; }, "Give each group a zero point");
  command.add_option("--rule", options.rule, "Reproduce another tool's rounding, such as autoawq")
      ->check(CheckText);
  command.add_option("--method", options.method, "How hard to search: rtn, mse or gptq")
      ->check(CheckText);
  AddChoice<DType>(command, "--scale-dtype", {DType::kFloat16, DType::kBFloat16, DType::kFloat32},
                   options.scale_dtype, "The type of the scales, where the scheme leaves a choice");
  AddChoice<Sparsity>(command, "--sparsity", {Sparsity::kTwoOfFour, Sparsity::kBlock},
                      scheme.sparsity, "Prune to 2:4, or leave out the blocks that are zero");
  command.add_option("--block-size", scheme.block_size, "The side of a block: 16, 32, 64 or 128");
  command.add_option("--prune-share", options.prune_share,
                     "The share of the blocks to drop, smallest first: 0 to 1");
  return name;
}

constexpr const char* kSourceHelp =
    "A .safetensors file, a model folder, or OWNER/MODEL on the Hugging Face hub";

CLI::Option* AddFrom(CLI::App& command, std::string& layout) {
  return command
      .add_option("--from", layout, "The layout of SRC, if no config or metadata says it")
      ->type_name("LAYOUT")
      ->check(CheckText);
}

CLI::App* AddPut(CLI::App& app, PutArguments& arguments) {
  CLI::App* put =
      app.add_subcommand("put", "Load a checkpoint's layers as weights that the daemon keeps");
  put->add_option("SRC", arguments.source, absl::StrCat(kSourceHelp, "; or a .npy file"))
      ->required();
  put->add_option("TENSOR", arguments.tensors, "By default the weights of all linear layers");
  put->add_option("--name", arguments.name, "By default the tensor's, without .weight")
      ->check(CheckText);
  put->add_option("--prefix", arguments.prefix, "Put before each name, such as llama/")
      ->check(CheckText);
  CLI::Option* force =
      put->add_flag("--force", arguments.force, "Replace the weights that have the same names");
  put->add_flag("--keep-existing", arguments.keep_existing, "Skip the layers whose names are taken")
      ->excludes(force);
  put->add_flag("--json", arguments.json, "Print one object");
  CLI::Option* scheme = AddSchemeOptions(*put, arguments.options);
  for (const char* flag :
       {"--group-size", "--input-group-size", "--asymmetric", "--rule", "--method", "--scale-dtype",
        "--sparsity", "--block-size", "--prune-share"}) {
    put->get_option(flag)->needs(scheme);
  }
  put->add_flag("--join-experts", arguments.join_experts,
                "Make two weights of each block's experts, as Moe takes them")
      ->excludes("--sparsity");
  AddFrom(*put, arguments.from)->excludes(scheme);
  return put;
}

CLI::App* AddGemm(CLI::App& app, GemmArguments& arguments) {
  CLI::App* gemm = app.add_subcommand("gemm", "Compute y = x * transpose(W) + bias");
  gemm->add_option("WEIGHT", arguments.weight, "A name or an id")->check(CheckText)->required();
  gemm->add_option("INPUT", arguments.input, "A .safetensors or .npy file with x")->required();
  gemm->add_option("--tensor", arguments.tensor, "Which is x, if the file holds several");
  gemm->add_option("-o,--output", arguments.output, "Save y in this .safetensors file");
  AddChoice<DType>(*gemm, "--out-dtype", {DType::kFloat16, DType::kBFloat16, DType::kFloat32},
                   arguments.options.out_dtype, "The type of y; by default that of x");
  gemm->add_option("--expert-ids", arguments.expert_ids,
                   "The tensor of INPUT with the expert of each row of x");
  CLI::Option* top_k = gemm->add_option("--top-k", arguments.top_k,
                                        "Only the best so many of each row, and their indices")
                           ->check(CLI::Range(1, 1024));
  gemm->add_option("--and", arguments.more_weights, "Also rank the rows of this weight; repeatable")
      ->check(CheckText)
      ->allow_extra_args(false)
      ->needs(top_k);
  gemm->add_option("--mask", arguments.mask, "The tensor of INPUT with a bit for each allowed row")
      ->needs(top_k);
  gemm->add_flag("--force", arguments.force, "Replace the output if it exists");
  return gemm;
}

CLI::App* AddRewrite(CLI::App& app, const char* name, const char* help,
                     RewriteArguments& arguments) {
  CLI::App* command = app.add_subcommand(name, help);
  checkpoint::RewriteOptions& options = arguments.options;
  command->add_option("SRC", arguments.source, kSourceHelp)->required();
  command->add_option("DST", options.target, "The file or folder to write")->required();
  command->add_flag("--force", options.force, "Replace the checkpoint at DST");
  command->add_flag("--dry-run", options.dry_run, "Print the plan, and write nothing");
  command->add_flag("--json", arguments.json, "Print the report as one object");
  command->add_option("--jobs", options.workers, "How many tensors to work on at once")
      ->check(CLI::Range(1, 256));
  command->add_option("--max-memory", options.memory_bytes, "For the tensors in flight: 768MiB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true))
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 50).description(""));
  command->add_flag_callback(
      "--no-fsync", [&options] { options.durable = false; },
      "Do not wait for DST to reach the disk");
  return command;
}

void AddFor(CLI::App& command, std::optional<checkpoint::Loader>& loader) {
  using enum checkpoint::Loader;
  AddChoice<checkpoint::Loader>(command, "--for", {kVllm, kSglang, kTransformers, kQuantd}, loader,
                                "The one loader to write for; by default all of them");
}

// Returns the options that say how much of the data is used, and where.
std::vector<CLI::Option*> AddWindows(CLI::App& command, DataArguments& arguments) {
  return {command.add_option("--samples", arguments.samples, "The most windows of text")
              ->check(CLI::Range(1, 1 << 20))
              ->capture_default_str(),
          command.add_option("--length", arguments.length, "The most tokens in a window")
              ->check(CLI::Range(2, 1 << 20))
              ->capture_default_str(),
          command.add_option("--device", arguments.device, "The torch device that runs the model")
              ->capture_default_str()};
}

CLI::App* AddQuantize(CLI::App& app, RewriteArguments& arguments) {
  CLI::App* quantize = AddRewrite(app, "quantize", "Quantize a model's linear layers", arguments);
  checkpoint::Request& request = arguments.request;
  AddSchemeOptions(*quantize, request.options)->required();
  quantize->add_option("--layout", request.layout,
                       "Whose tensors to write; by default compressed_tensors, where it can");
  AddFor(*quantize, request.loader);
  quantize->add_option("--include", request.include, "Only the tensors that match; may be repeated")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
  quantize->add_option("--exclude", request.exclude, "None of those that match; may be repeated")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
  const auto set_overrides = [&request](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) {
      const size_t equals = text.rfind('=');
      if (equals == std::string::npos) {
        throw CLI::ValidationError("--override", Quoted(text) + " lacks a scheme; give it as " +
                                                     "PATTERN=SCHEME, such as self_attn=fp8");
      }
      request.overrides.push_back({text.substr(0, equals), text.substr(equals + 1)});
    }
  };
  quantize
      ->add_option_function<std::vector<std::string>>(
          "--override", set_overrides, "Another scheme for the layers that match; may be repeated")
      ->type_name("PATTERN=SCHEME")
      ->check(CheckText)
      ->allow_extra_args(false);
  const auto set_data = [&arguments](const std::string& data) {
    arguments.calibration.data = data;
    arguments.request.calibrates = true;
  };
  CLI::Option* calibrate =
      quantize
          ->add_option_function<std::string>(
              "--calibrate", set_data, "Fit the result to a text, a .jsonl of chats or a data set")
          ->type_name("DATA")
          ->check([](const std::string& data) { return data.empty() ? "the name is empty" : ""; });
  for (CLI::Option* option : AddWindows(*quantize, arguments.calibration)) option->needs(calibrate);
  quantize
      ->add_option("--bits", request.bits,
                   "Widen the layers that matter most, up to this mean for a weight, such as 4.5")
      ->check(Between(4, 16))
      ->needs(calibrate);
  quantize
      ->add_option_function<std::string>(
          "--kv-cache", [&request](const std::string&) { request.scales_cache = true; },
          "Store scales for a key-value cache of this type")
      ->check(CLI::IsMember({"fp8"}))
      ->needs(calibrate);
  quantize->add_option("--stats", arguments.statistics, "From `python -m quantd.calibrate`")
      ->type_name("FILE")
      ->excludes(calibrate);
  quantize->add_flag("--static-inputs", request.static_inputs,
                     "Store a scale for each layer's inputs, from --calibrate or --stats");
  quantize->add_flag("--act-order", request.options.act_order,
                     "For gptq: round the inputs that matter most first");
  quantize->add_option("--damping", request.options.damping,
                       "For gptq: the share of the mean diagonal to add to it; by default 0.01");
  return quantize;
}

CLI::App* AddConvert(CLI::App& app, RewriteArguments& arguments) {
  CLI::App* convert =
      AddRewrite(app, "convert", "Rewrite a quantized model in another layout, exactly", arguments);
  convert->add_option("--layout", arguments.request.layout, "Whose tensors to write")
      ->check(CheckText)
      ->required();
  AddFor(*convert, arguments.request.loader);
  AddFrom(*convert, arguments.from);
  return convert;
}

CLI::App* AddDequantize(CLI::App& app, RewriteArguments& arguments) {
  CLI::App* dequantize =
      AddRewrite(app, "dequantize", "Expand a quantized model to floats", arguments);
  AddChoice<DType>(*dequantize, "--dtype", {DType::kFloat16, DType::kBFloat16, DType::kFloat32},
                   arguments.dtype, "The type of the expanded layers; by default the model's");
  AddFrom(*dequantize, arguments.from);
  return dequantize;
}

CLI::App* AddInspect(CLI::App& app, InspectArguments& arguments) {
  CLI::App* inspect = app.add_subcommand("inspect", "Say what a checkpoint is");
  inspect->add_option("SRC", arguments.source, kSourceHelp)->required();
  inspect->add_flag("--json", arguments.json, "Print one object");
  AddFrom(*inspect, arguments.from);
  return inspect;
}

CLI::App* AddEvaluate(CLI::App& app, EvaluateArguments& arguments) {
  CLI::App* evaluate =
      app.add_subcommand("evaluate", "Run a quantized model beside its source, in transformers");
  evaluate->add_option("SRC", arguments.source, "The model in floats: a folder or a hub name")
      ->required();
  evaluate->add_option("DST", arguments.target, "The quantized model")->required();
  evaluate
      ->add_option("--data", arguments.run.data,
                   "A text, a .jsonl of chats or a data set; by default a short text of our own")
      ->type_name("DATA");
  AddWindows(*evaluate, arguments.run);
  evaluate->add_flag("--json", arguments.json, "Print one object");
  return evaluate;
}

CLI::App* AddBench(CLI::App& app, BenchArguments& arguments, client::ClientOptions& connection) {
  CLI::App* bench = app.add_subcommand("bench", "Measure Gemm under a sweep of loads");
  CLI::Option* weight =
      bench->add_option("WEIGHT", arguments.weight, "A name or an id; by default a random weight")
          ->check(CheckText);
  bench->add_option("--shape", arguments.shape, "N,K of the random weight")
      ->delimiter(',')
      ->check(Between(1, kMaxRows));
  AddSchemeOptions(*bench, arguments.options);
  for (CLI::Option* option : bench->get_options()) {
    // The list also holds the options of `app`.
    const bool is_own = app.get_option_no_throw(option->get_name()) == nullptr;
    if (is_own && option != weight) option->excludes(weight);
  }
  bench->add_option("--concurrency", arguments.concurrency, "Callers; by default 1,4,16,64")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(Between(1, 1024));
  bench->add_option("--rate", arguments.rates, "Calls a second, however slow the answers are")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(Between(0.01, 1e6));
  bench->add_option("--seconds", arguments.seconds, "The length of each step")
      ->check(Between(0.01, 86400))
      ->capture_default_str();
  bench->add_option("--rows", arguments.rows, "Rows of x in a call")->check(Between(1, 65536));
  bench->add_option("--top-k", arguments.top_k, "Ask for the best so many of each row")
      ->check(Between(1, 1024));
  bench->add_flag_callback(
      "--unary", [&connection] { connection.stream = false; }, "Use Gemm in place of StreamGemm");
  bench->add_flag("--json", arguments.json, "Print an object for each step");
  return bench;
}

// Their variables differ from the daemon's, which name the other half of each credential.
void AddConnectionOptions(CLI::App& app, client::ClientOptions& options) {
  const auto add = [&](const char* flag, auto& value, const char* type, const char* help) {
    return app.add_option(flag, value, help)->type_name(type);
  };
  const auto set_timeout = [&options](double seconds) {
    if (!(seconds > 0 && seconds < 1e7))
      throw CLI::ValidationError("--timeout", "use 0.001 to 1e7");
    options.timeout =
        std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
  };
  for (CLI::Option* option : {
           add("--token-file", options.token_file, "FILE",
               "Holds a bearer token; or else put the token in QUANTD_CLIENT_TOKEN"),
           app.add_flag("--tls", options.tls, "Use TLS, as each of the next four does too"),
           add("--tls-ca", options.tls_ca, "FILE", "The authorities to trust, in PEM"),
           add("--tls-cert", options.tls_cert, "FILE", "This client's certificate, for mutual TLS"),
           add("--tls-key", options.tls_key, "FILE", "Its key"),
           add("--tls-server-name", options.tls_server_name, "NAME",
               "What the daemon's certificate names, if not the host of --server"),
           add("--local-socket", options.local_socket, "PATH",
               "The daemon's --local-socket, for Gemm through shared memory"),
           add("--retries", options.retries, "COUNT", "While the daemon is unavailable"),
           app.add_option_function<double>("--timeout", set_timeout, "For each operation")
               ->type_name("SECONDS"),
       }) {
    const std::string name = absl::StrReplaceAll(option->get_single_name(), {{"-", "_"}});
    option->group("Connection")->envname("QUANTD_CLIENT_" + absl::AsciiStrToUpper(name));
  }
  // No flag, since other users can see a command line.
  app.parse_complete_callback([&options] {
    const char* token = std::getenv("QUANTD_CLIENT_TOKEN");
    if (token != nullptr && options.token_file.empty()) options.token = token;
  });
}

int Main(int argc, char** argv) {
  client::PreferLatency();
  CLI::App app("Quantizes checkpoints, and manages the weights of a quantd daemon.", "quantctl");
  app.set_version_flag("--version", "quantctl " QUANTD_VERSION);
  app.require_subcommand(1);
  app.fallthrough();
  std::string server;
  app.add_option(
         "--server", server,
         absl::StrCat("HOST:PORT or unix:PATH. Without it, quantize and dequantize start a private "
                      "daemon, and the other commands use ",
                      kDefaultServer))
      ->type_name("ADDRESS")
      ->envname("QUANTD_SERVER");
  client::ClientOptions options;
  AddConnectionOptions(app, options);

  absl::Status status;
  const auto with_client = [&](const std::function<absl::Status(const client::Client&)>& run) {
    return [&status, &server, &options, run] {
      const auto client =
          client::Client::Connect(server.empty() ? kDefaultServer : server, options);
      status = client.ok() ? run(*client) : client.status();
    };
  };
  PutArguments put;
  std::vector<std::string> doomed;
  GemmArguments gemm;
  BenchArguments bench;
  InspectArguments inspect;
  EvaluateArguments evaluate;
  RewriteArguments rewrite;
  const auto rewriting = [&](absl::Status (*run)(const RewriteArguments&)) {
    return [&, run] {
      rewrite.options.server = server;
      rewrite.options.client = options;
      status = run(rewrite);
    };
  };
  AddQuantize(app, rewrite)->callback(rewriting(Quantize));
  AddConvert(app, rewrite)->callback(rewriting(Convert));
  AddDequantize(app, rewrite)->callback(rewriting(Dequantize));
  AddInspect(app, inspect)->callback([&] { status = Inspect(inspect); });
  AddEvaluate(app, evaluate)->callback([&] { status = Evaluate(evaluate); });
  app.add_subcommand("info", "Describe the daemon")->callback(with_client(Info));
  AddPut(app, put)->callback(with_client([&](const auto& client) { return Put(client, put); }));
  app.add_subcommand("ls", "List the daemon's weights")->callback(with_client(List));
  app.add_subcommand("rm", "Delete weights")
      ->callback(with_client([&](const auto& client) { return Remove(client, doomed); }))
      ->add_option("WEIGHT", doomed, "Names or ids")
      ->check(CheckText)
      ->required();
  AddStore(app, status, with_client);
  AddGemm(app, gemm)->callback(with_client([&](const auto& client) { return Gemm(client, gemm); }));
  AddBench(app, bench, options)->callback(with_client([&](const auto& client) {
    return Bench(client, bench);
  }));

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (argc == 1) std::cerr << app.help();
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

#include "server/tracing/settings.h"

#include <utf8_validity.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "formats/status.h"
#include "wire/secret_file.h"

namespace quantd::tracing {
namespace {

// An empty one counts as unset.
struct Variable {
  explicit Variable(std::string name) : name(std::move(name)) {
    if (const char* text = std::getenv(this->name.c_str())) {
      value = absl::StripAsciiWhitespace(text);
    }
  }

  // One of the exporter's, of which that for traces wins over that for all signals.
  static Variable OfExporter(std::string_view suffix) {
    const Variable own(absl::StrCat("OTEL_EXPORTER_OTLP_TRACES_", suffix));
    return own.value.empty() ? Variable(absl::StrCat("OTEL_EXPORTER_OTLP_", suffix)) : own;
  }

  bool Is(std::string_view word) const { return absl::EqualsIgnoreCase(value, word); }
  absl::Status Wrong(std::string_view remedy) const {
    return InvalidArgument(name, " is ", Quoted(value), "; use ", remedy);
  }

  std::string name;
  std::string value;
};

absl::Status ReadCount(const Variable& variable, int64_t& count) {
  int32_t number = 0;
  if (variable.value.empty()) return absl::OkStatus();
  if (!absl::SimpleAtoi(variable.value, &number) || number < 1) {
    return variable.Wrong("a whole number from 1");
  }
  count = number;
  return absl::OkStatus();
}

absl::Status ReadTime(const Variable& variable, std::chrono::milliseconds& time) {
  int64_t count = time.count();
  ABSL_RETURN_IF_ERROR(ReadCount(variable, count));
  time = std::chrono::milliseconds(count);
  return absl::OkStatus();
}

std::string PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    std::string byte;
    const bool is_escape = text[i] == '%' && i + 2 < text.size() &&
                           absl::HexStringToBytes(text.substr(i + 1, 2), &byte);
    decoded += is_escape ? byte[0] : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

absl::StatusOr<std::map<std::string, std::string>> ReadPairs(const Variable& variable) {
  std::map<std::string, std::string> pairs;
  for (const std::string_view pair : absl::StrSplit(variable.value, ',', absl::SkipWhitespace())) {
    const size_t equals = pair.find('=');
    const std::string key(absl::StripAsciiWhitespace(pair.substr(0, equals)));
    std::string value = PercentDecoded(absl::StripAsciiWhitespace(pair.substr(equals + 1)));
    if (equals == std::string_view::npos || key.empty() ||
        !utf8_range::IsStructurallyValid(absl::StrCat(key, " ", value))) {
      return InvalidArgument(variable.name, " has a malformed entry; use KEY=VALUE,KEY=VALUE");
    }
    pairs[key] = std::move(value);
  }
  return pairs;
}

// gRPC's rules for metadata, which it enforces by aborting. They are stricter than HTTP's.
absl::Status ReadHeaders(Collector& collector) {
  const Variable variable = Variable::OfExporter("HEADERS");
  ABSL_ASSIGN_OR_RETURN(const auto pairs, ReadPairs(variable));
  const auto is_of_key = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("-_.", c);
  };
  for (const auto& [key, value] : pairs) {
    if (!std::ranges::all_of(key, is_of_key) || !std::ranges::all_of(value, absl::ascii_isprint)) {
      return InvalidArgument(variable.name,
                             " has a malformed entry; use letters, digits and -_. in a key, and "
                             "printable ASCII in a value");
    }
    collector.headers[absl::AsciiStrToLower(key)] = value;
  }
  return absl::OkStatus();
}

absl::Status ReadEndpoint(Collector& collector) {
  const Variable variable = Variable::OfExporter("ENDPOINT");
  std::string_view url = variable.value;
  if (url.empty()) url = collector.is_grpc ? "http://localhost:4317" : "http://localhost:4318";
  if (absl::StrContains(url, '@')) {
    return InvalidArgument(variable.name,
                           " has credentials in it; give them in OTEL_EXPORTER_OTLP_HEADERS");
  }
  constexpr std::string_view kRemedy = "a URL such as http://collector:4318";
  collector.uses_tls = absl::ConsumePrefix(&url, "https://");
  if (!collector.uses_tls && !absl::ConsumePrefix(&url, "http://")) {
    if (!collector.is_grpc || absl::StrContains(url, "://")) return variable.Wrong(kRemedy);
    collector.uses_tls = !Variable::OfExporter("INSECURE").Is("true");
  }
  collector.authority = url.substr(0, url.find('/'));
  if (collector.authority.empty() || !std::ranges::all_of(url, absl::ascii_isgraph)) {
    return variable.Wrong(kRemedy);
  }
  if (collector.is_grpc) return absl::OkStatus();
  const std::string_view path = url.substr(collector.authority.size());
  if (absl::StrContains(variable.name, "TRACES")) {
    collector.path = path.empty() ? "/" : path;
  } else {
    collector.path = absl::StrCat(absl::StripSuffix(path, "/"), "/v1/traces");
  }
  return absl::OkStatus();
}

absl::Status ReadCollector(Collector& collector) {
  const Variable protocol = Variable::OfExporter("PROTOCOL");
  collector.is_grpc = protocol.Is("grpc");
  if (!collector.is_grpc && !protocol.Is("") && !protocol.Is("http/protobuf")) {
    return protocol.Wrong("http/protobuf or grpc");
  }
  for (const auto& [suffix, path] : {std::pair("CERTIFICATE", &collector.certificate),
                                     std::pair("CLIENT_CERTIFICATE", &collector.client_certificate),
                                     std::pair("CLIENT_KEY", &collector.client_key)}) {
    const Variable file = Variable::OfExporter(suffix);
    ABSL_RETURN_IF_ERROR(ReadSecretFile(file.name, file.value).status());
    *path = file.value;
  }
  if (collector.client_certificate.empty() != collector.client_key.empty()) {
    return InvalidArgument(
        "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY go together; give "
        "both");
  }
  ABSL_RETURN_IF_ERROR(ReadEndpoint(collector));
  ABSL_RETURN_IF_ERROR(ReadHeaders(collector));
  return ReadTime(Variable::OfExporter("TIMEOUT"), collector.timeout);
}

absl::Status ReadSampler(Settings& settings) {
  const Variable sampler("OTEL_TRACES_SAMPLER");
  if (sampler.value.empty()) return absl::OkStatus();
  const std::string name = absl::AsciiStrToLower(sampler.value);
  std::string_view rule = name;
  settings.follows_parent = absl::ConsumePrefix(&rule, "parentbased_");
  if (rule == "always_on" || rule == "always_off") {
    settings.sampled_share = rule == "always_on" ? 1 : 0;
    return absl::OkStatus();
  }
  if (rule != "traceidratio") {
    return sampler.Wrong("always_on, always_off or traceidratio, with or without parentbased_");
  }
  const Variable argument("OTEL_TRACES_SAMPLER_ARG");
  double& share = settings.sampled_share;
  const bool is_right = argument.value.empty() ||
                        (absl::SimpleAtod(argument.value, &share) && share >= 0 && share <= 1);
  return is_right ? absl::OkStatus() : argument.Wrong("a number from 0 to 1");
}

}  // namespace

absl::StatusOr<std::optional<Settings>> Settings::FromEnvironment() {
  const Variable exporter("OTEL_TRACES_EXPORTER");
  if (Variable("OTEL_SDK_DISABLED").Is("true") || exporter.Is("none")) return std::nullopt;
  if (exporter.Is("") && Variable::OfExporter("ENDPOINT").Is("")) return std::nullopt;
  if (!exporter.Is("") && !exporter.Is("otlp")) return exporter.Wrong("otlp or none");

  Settings settings;
  ABSL_RETURN_IF_ERROR(ReadCollector(settings.collector));
  ABSL_RETURN_IF_ERROR(ReadSampler(settings));
  ABSL_ASSIGN_OR_RETURN(settings.resource, ReadPairs(Variable("OTEL_RESOURCE_ATTRIBUTES")));
  if (const Variable service("OTEL_SERVICE_NAME"); !service.value.empty()) {
    if (!utf8_range::IsStructurallyValid(service.value)) return service.Wrong("UTF-8 text");
    settings.resource["service.name"] = service.value;
  }
  ABSL_RETURN_IF_ERROR(ReadTime(Variable("OTEL_BSP_SCHEDULE_DELAY"), settings.delay));
  ABSL_RETURN_IF_ERROR(ReadCount(Variable("OTEL_BSP_MAX_QUEUE_SIZE"), settings.max_queued_calls));
  ABSL_RETURN_IF_ERROR(
      ReadCount(Variable("OTEL_BSP_MAX_EXPORT_BATCH_SIZE"), settings.max_batch_calls));
  settings.max_batch_calls = std::min(settings.max_batch_calls, settings.max_queued_calls);
  return settings;
}

}  // namespace quantd::tracing

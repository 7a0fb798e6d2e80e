#include "server/log.h"

#include <utf8_validity.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <mutex>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

namespace quantd {
namespace {

constexpr int kMaxLinesPerSecond = 100;
constexpr std::string_view kLevelNames[] = {"debug", "info", "warning", "error"};

LogOptions log_options;

// As a JSON string. A byte that is no part of UTF-8 text becomes U+FFFD.
std::string Quote(std::string_view text) {
  std::string quoted = "\"";
  while (!text.empty()) {
    const size_t valid = utf8_range::SpanStructurallyValid(text);
    for (const char c : text.substr(0, valid)) {
      if (c == '"' || c == '\\') quoted += '\\';
      absl::ascii_iscntrl(c) ? quoted += absl::StrFormat("\\u%04x", c) : quoted += c;
    }
    if (valid < text.size()) quoted += "\\ufffd";
    text.remove_prefix(std::min(valid + 1, text.size()));
  }
  return quoted + '"';
}

bool IsWord(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char c) {
    return absl::ascii_isgraph(c) && c != '"' && c != '\\' && c != '=';
  });
}

class AbseilSink final : public absl::LogSink {
  void Send(const absl::LogEntry& entry) override {
    const absl::LogSeverity severity = entry.log_severity();
    const LogLevel level = severity == absl::LogSeverity::kInfo      ? LogLevel::kInfo
                           : severity == absl::LogSeverity::kWarning ? LogLevel::kWarning
                                                                     : LogLevel::kError;
    // Abseil writes its last words itself, whatever the throttle says.
    LogThrottled(level, "note",
                 {{"message", entry.text_message()}, {"source", entry.source_basename()}});
  }
};

}  // namespace

void StartLog(const LogOptions& options) {
  log_options = options;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  static absl::NoDestructor<AbseilSink> sink;
  absl::AddLogSink(sink.get());
}

bool LogsAt(LogLevel level) { return level >= log_options.level; }

void Log(LogLevel level, std::string_view event, const std::vector<LogField>& fields) {
  if (!LogsAt(level)) return;
  const std::string time =
      absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", absl::Now(), absl::UTCTimeZone());
  const std::string_view name = kLevelNames[static_cast<int>(level)];
  const bool json = log_options.format == LogFormat::kJson;
  std::string line =
      json ? absl::StrFormat(R"({"time":"%s","level":"%s","event":"%s")", time, name, event)
           : absl::StrCat(time, " ", name, " ", event);
  for (const LogField& field : fields) {
    const bool bare = field.is_number || (!json && IsWord(field.value));
    absl::StrAppend(&line, json ? ",\"" : " ", field.key, json ? "\":" : "=",
                    bare ? field.value : Quote(field.value));
  }
  line += json ? "}\n" : "\n";
  std::fwrite(line.data(), 1, line.size(), stderr);
}

void LogThrottled(LogLevel level, std::string_view event, std::vector<LogField> fields) {
  if (!LogsAt(level)) return;
  if (!LogsAt(LogLevel::kDebug)) {
    static std::mutex mutex;
    static std::chrono::steady_clock::time_point second_end;
    static int lines = 0;
    static int64_t dropped = 0;
    const std::scoped_lock lock(mutex);
    if (const auto now = std::chrono::steady_clock::now(); now >= second_end) {
      second_end = now + std::chrono::seconds(1);
      lines = 0;
    }
    if (lines == kMaxLinesPerSecond) {
      ++dropped;
      return;
    }
    ++lines;
    if (dropped > 0) fields.emplace_back("lines_dropped", std::exchange(dropped, 0));
  }
  Log(level, event, fields);
}

}  // namespace quantd

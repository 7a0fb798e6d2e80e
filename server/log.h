// The daemon's log: one line an event, on stderr.

#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"

namespace quantd {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError };
enum class LogFormat : uint8_t { kText, kJson };

struct LogOptions {
  LogLevel level = LogLevel::kInfo;
  LogFormat format = LogFormat::kText;
};

struct LogField {
  LogField(std::string_view key, std::string_view text) : key(key), value(text) {}
  // It must be finite.
  template <typename Number>
    requires std::integral<Number> || std::floating_point<Number>
  LogField(std::string_view key, Number number)
      : key(key), value(absl::StrCat(number)), is_number(true) {}

  std::string_view key;
  std::string value;
  bool is_number = false;
};

// Also takes over Abseil's log, which gRPC writes to. Call it once, before any thread starts.
void StartLog(const LogOptions& options);

bool LogsAt(LogLevel level);

// `event` and the keys are plain words. Values may hold any bytes, and never break the line.
void Log(LogLevel level, std::string_view event, const std::vector<LogField>& fields = {});

// The same for events that callers can cause at will. Past 100 lines a second they are dropped, and
// the next line says how many. Nothing is dropped at LogLevel::kDebug.
void LogThrottled(LogLevel level, std::string_view event, std::vector<LogField> fields);

}  // namespace quantd

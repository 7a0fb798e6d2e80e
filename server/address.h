// The addresses that the daemon listens on.

#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace quantd {

// HOST:PORT or unix:PATH.
struct Address {
  std::string host;  // An IPv6 address keeps its brackets.
  int port = 0;      // 0 is any free one.
  std::string path;  // Set for a Unix socket, and then the others are not.

  static absl::StatusOr<Address> Parse(std::string_view text);

  // Without brackets.
  std::string HostName() const;
  std::string Text() const;
  // The same with the characters of `path` escaped that gRPC would read as parts of a URI.
  std::string Uri() const;

  // Whether `host` stands for any address but a loopback one.
  bool IsBeyondLoopback() const;

  // Says why listening here would fail. gRPC tells only its log, takes a Unix socket away from the
  // daemon that has it, and is content with any one of a host name's addresses.
  absl::Status CheckFree() const;
};

}  // namespace quantd

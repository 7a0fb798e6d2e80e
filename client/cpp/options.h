// How a client reaches its daemon.

#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace quantd::client {

struct ClientOptions {
  // For a whole operation, its transfers and retries included. By default there is none.
  std::optional<std::chrono::milliseconds> timeout;
  // How often an operation starts again when its daemon is unavailable or has lost its buffers.
  // The pauses double from 25 ms to 1 s, so these take about 3 s in all.
  int retries = 8;

  // A bearer token, or else a file that holds one and is read again as it changes.
  std::string token;
  std::string token_file;

  // TLS is on if any of these is set.
  bool tls = false;
  std::string tls_ca;           // A PEM file of the authorities to trust; by default the system's.
  std::string tls_cert;         // PEM files of this client's own certificate
  std::string tls_key;          // and key, for mutual TLS.
  std::string tls_server_name;  // What the daemon's certificate names, if not the address's host.

  // The most connections that large tensors and concurrent streams are spread over.
  int connections = 8;
  // Whether Gemm on a weight takes StreamGemm, which is quicker than the unary call.
  bool stream = true;
  // The daemon's --local-socket. Gemm on a weight and all large tensors then pass through shared
  // memory. That of another daemon than the one at the address is refused.
  std::string local_socket;
  // How long Gemm spins for its reply before it sleeps. At most a quarter of the cores do.
  std::chrono::microseconds busy_poll{500};
};

struct LocalOptions {
  // By default the `quantd` beside the running program, or else the one on PATH.
  std::string program;
  // More flags for it, such as {"--devices", "cpu"}.
  std::vector<std::string> flags;
  // Its credentials and `local_socket` do not apply.
  ClientOptions client;
};

// Makes gRPC, throughout this process, use its sockets on the calling threads, which cuts the time
// of a small call to a fraction. Call it first in main, before any thread starts.
void PreferLatency();

}  // namespace quantd::client

// The daemon's side of the local path, which wire/packets.h and wire/local_link.h describe.

#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "server/rpc/request.h"

namespace quantd::rpc {

// Gives each link a thread, which runs its requests one after another.
class LocalServer {
 public:
  // Listens on the socket `path`, for this user and group. `backend` must outlive the server.
  static absl::StatusOr<std::unique_ptr<LocalServer>> Start(const std::string& path,
                                                            const Backend& backend);
  // Ends each link after the request that it is running, and removes the socket.
  ~LocalServer();

 private:
  class Session;

  LocalServer(std::string path, int socket, const Backend& backend);
  void AcceptAll();

  const std::string path_;
  const int socket_;
  const Backend& backend_;
  std::atomic<bool> stopping_ = false;
  std::jthread acceptor_;
};

}  // namespace quantd::rpc

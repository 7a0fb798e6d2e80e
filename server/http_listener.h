#pragma once

#include <httplib.h>

#include <chrono>
#include <future>
#include <string>

namespace quantd {

// Runs an HTTP server on a port of its own, until this is destroyed.
class HttpListener {
 public:
  explicit HttpListener(httplib::Server& server) : server_(server) {}
  ~HttpListener() { server_.stop(); }

  // `host` has no brackets, and port 0 picks a free one.
  bool Start(const std::string& host, int port) {
    // The default would share the port with another daemon.
    server_.set_socket_options([](socket_t socket) {
      const int on = 1;
      setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    });
    port_ = port == 0                          ? server_.bind_to_any_port(host)
            : server_.bind_to_port(host, port) ? port
                                               : -1;
    if (port_ < 0) return false;
    ended_ = std::async(std::launch::async, [this] { server_.listen_after_bind(); });
    server_.wait_until_ready();
    return true;
  }

  // Closes the port. False if a connection is still open after `patience`.
  bool Stop(std::chrono::seconds patience) {
    server_.stop();
    return ended_.wait_for(patience) == std::future_status::ready;
  }

  int port() const { return port_; }

 private:
  httplib::Server& server_;
  int port_ = 0;
  std::future<void> ended_;  // Its destructor waits.
};

}  // namespace quantd

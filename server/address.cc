#include "server/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <limits>
#include <memory>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "formats/status.h"

namespace quantd {
namespace {

// The errno of binding a new socket to `address`, or 0.
int TryBind(const sockaddr* address, socklen_t size) {
  const int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd < 0) return errno;
  const absl::Cleanup closer = [fd] { close(fd); };
  const int on = 1;  // The lingering connections of an earlier daemon are no obstacle.
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  return bind(fd, address, size) == 0 ? 0 : errno;
}

// The errno that listening on `path` would give, or 0. A socket that nobody listens on is removed.
int TryUnix(const std::string& path) {
  sockaddr_un un{.sun_family = AF_UNIX};
  if (path.size() >= sizeof(un.sun_path)) return ENAMETOOLONG;
  path.copy(un.sun_path, path.size());
  const auto* address = reinterpret_cast<const sockaddr*>(&un);
  if (struct stat file{}; lstat(path.c_str(), &file) == 0) {
    if (!S_ISSOCK(file.st_mode)) return EEXIST;
    const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    const bool stale = connect(fd, address, sizeof(un)) != 0 && errno == ECONNREFUSED;
    close(fd);
    if (!stale) return EADDRINUSE;
    unlink(path.c_str());
  }
  const int error = TryBind(address, sizeof(un));
  if (error == 0) unlink(path.c_str());
  return error;
}

// The same for the addresses of a host: one must be usable, and none may be taken.
int TryTcp(const addrinfo* addresses) {
  bool usable = false;
  int error = 0;
  for (; addresses != nullptr; addresses = addresses->ai_next) {
    error = TryBind(addresses->ai_addr, addresses->ai_addrlen);
    if (error == EADDRINUSE) return error;
    usable |= error == 0;
  }
  return usable ? 0 : error;
}

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<AddressList> Resolve(const Address& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int result =
      getaddrinfo(address.HostName().c_str(), absl::StrCat(address.port).c_str(), &hints, &found);
  if (result != 0) return absl::NotFoundError(gai_strerror(result));
  return AddressList(found, freeaddrinfo);
}

bool IsLoopback(const sockaddr& address) {
  if (address.sa_family == AF_INET) {
    const uint32_t host = ntohl(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr);
    return host >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  const in6_addr& host = reinterpret_cast<const sockaddr_in6&>(address).sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&host) ||
         (IN6_IS_ADDR_V4MAPPED(&host) && host.s6_addr[12] == IN_LOOPBACKNET);
}

}  // namespace

absl::StatusOr<Address> Address::Parse(std::string_view text) {
  if (std::string_view path = text; absl::ConsumePrefix(&path, "unix:")) {
    if (path.starts_with("///")) path.remove_prefix(2);
    if (!path.empty()) return Address{.path = std::string(path)};
  } else if (const size_t colon = text.rfind(':'); colon != std::string_view::npos && colon > 0) {
    Address address{.host = std::string(text.substr(0, colon))};
    const bool bracketed = address.host.starts_with('[') && address.host.ends_with(']');
    if ((bracketed || address.host.find(':') == std::string::npos) &&
        absl::SimpleAtoi(text.substr(colon + 1), &address.port) && address.port >= 0 &&
        address.port <= std::numeric_limits<uint16_t>::max()) {
      return address;
    }
  }
  return InvalidArgument(Quoted(text),
                         " is no address; use HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051");
}

std::string Address::HostName() const {
  return std::string(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
}

std::string Address::Text() const {
  return path.empty() ? absl::StrCat(host, ":", port) : absl::StrCat("unix:", path);
}

std::string Address::Uri() const {
  return absl::StrReplaceAll(Text(), {{"%", "%25"}, {"?", "%3F"}, {"#", "%23"}, {"//", "/"}});
}

bool Address::IsBeyondLoopback() const {
  if (!path.empty()) return false;
  const absl::StatusOr<AddressList> found = Resolve(*this);
  if (!found.ok()) return true;
  for (const addrinfo* entry = found->get(); entry != nullptr; entry = entry->ai_next) {
    if (!IsLoopback(*entry->ai_addr)) return true;
  }
  return false;
}

absl::Status Address::CheckFree() const {
  const auto refuse = [&](std::string_view reason) {
    return absl::UnavailableError(absl::StrCat("cannot listen on ", Quoted(Text()), ": ", reason));
  };
  int error = 0;
  if (path.empty()) {
    const absl::StatusOr<AddressList> found = Resolve(*this);
    if (!found.ok()) return refuse(found.status().message());
    error = TryTcp(found->get());
  } else {
    error = TryUnix(path);
  }
  if (error == 0) return absl::OkStatus();
  return refuse(absl::StrCat(
      std::generic_category().message(error),
      error == EADDRINUSE ? "; stop the daemon or program that has it, or choose another" : ""));
}

}  // namespace quantd

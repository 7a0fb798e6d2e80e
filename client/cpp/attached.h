#pragma once

#include <quantd/kernels.h>

#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "client/cpp/types.h"

namespace quantd::client {

// A weight inside this process, from Client::Attach. It needs neither the client nor the daemon any
// more. Copies share it, and the last to go waits for the work that is queued. Thread-safe.
class Attached {
 public:
  const Weight& weight() const { return weight_; }
  // Whether it is the daemon's own memory, and no copy.
  bool shared() const { return shared_; }
  // For the functions of <quantd/kernels.h>, but quantd_weight_close.
  quantd_weight* handle() const { return handle_.get(); }

  // quantd_gemm.
  absl::Status Gemm(const quantd_gemm_args& args) const;
  // quantd_moe, with this weight as `up`.
  absl::Status Moe(const Attached& down, const quantd_moe_args& args) const;

 private:
  friend class Client;
  Attached(Weight weight, bool shared, quantd_weight* handle);

  Weight weight_;
  bool shared_;
  std::shared_ptr<quantd_weight> handle_;
};

}  // namespace quantd::client

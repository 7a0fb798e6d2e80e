// quantctl store: check, export and import.

#pragma once

#include <CLI/App.hpp>
#include <functional>

#include "absl/status/status.h"
#include "client/cpp/client.h"

namespace quantd::cli {

using ClientCommand = std::function<absl::Status(const client::Client&)>;

// `check` leaves its outcome in `status`. The others run as what `with_client` makes of them.
void AddStore(CLI::App& app, absl::Status& status,
              const std::function<std::function<void()>(const ClientCommand&)>& with_client);

}  // namespace quantd::cli

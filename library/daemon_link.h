// The library's side of the requests that map a weight, which wire/packets.h describes.

#pragma once

#include <memory>
#include <string>

#include "devices/device.h"
#include "library/weight.h"

namespace quantd::library {

struct HeldWeight {
  ExportedWeight exported;
  std::shared_ptr<const void> hold;  // The daemon counts the weight as mapped until this goes.
};

// The weights from one daemon share a connection, which closes with the last of them.
absl::StatusOr<HeldWeight> RequestMapping(const MapRequest& request,
                                          const std::string& sharing_key);

}  // namespace quantd::library

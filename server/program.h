#pragma once

#include "server/daemon.h"

namespace quantd {

// The program `quantd`, from its flags to its exit status.
int RunProgram(int argc, char** argv, const DeviceOpener& open_devices);

}  // namespace quantd

// Included ahead of every file in a sanitized build. Under a sanitizer Abseil and protobuf lay out
// their classes differently, and the prebuilt libraries were compiled without one.

#pragma once

#include "absl/base/config.h"

#undef ABSL_HAVE_ADDRESS_SANITIZER
#undef ABSL_HAVE_THREAD_SANITIZER

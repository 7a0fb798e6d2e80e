// The functions of the C header. No exception leaves them.

#include <quantd/kernels.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <new>
#include <string>
#include <vector>

#include "formats/status.h"
#include "kernels/cuda/layout/slab_layout.h"
#include "library/arguments.h"

// NOLINTBEGIN(readability-identifier-naming)
struct quantd_weight {
  quantd::library::WeightRef weight;
  pid_t process = getpid();
};
// NOLINTEND(readability-identifier-naming)

namespace quantd::library {
namespace {

std::string& LastError() {
  thread_local std::string message;
  return message;
}

template <typename Body>
quantd_status Guarded(const Body& body) {
  absl::Status status;
  try {
    status = body();
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the host is out of memory");
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  if (!status.ok()) LastError() = status.message();
  return status.raw_code();
}

absl::Status CheckNotNull(std::initializer_list<std::pair<const char*, const void*>> arguments) {
  for (const auto& [name, pointer] : arguments) {
    if (pointer == nullptr) return InvalidArgument(name, " is null; give one");
  }
  return absl::OkStatus();
}

// Sets *result to a new handle, or else to null.
template <typename Make>
quantd_status Create(quantd_weight** result, const Make& make) {
  return Guarded([&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(CheckNotNull({{"the place for the result", result}}));
    *result = nullptr;
    ABSL_ASSIGN_OR_RETURN(WeightRef weight, make());
    *result = new quantd_weight{std::move(weight)};
    return absl::OkStatus();
  });
}

absl::StatusOr<WeightRef> Load(const quantd_matrix* matrix, int device) {
  ABSL_RETURN_IF_ERROR(CheckNotNull({{"matrix", matrix}}));
  ABSL_ASSIGN_OR_RETURN(const HostMatrix read, ReadMatrix(*matrix));
  return device == QUANTD_CPU ? LoadOnCpu(read.matrix, read.bias)
                              : LoadOnGpu(device, read.matrix, read.bias);
}

absl::StatusOr<WeightRef> Map(const char* local_socket, const char* token, const char* weight_id,
                              int device, double seconds) {
  constexpr double kLongestSeconds = 1e9;
  ABSL_RETURN_IF_ERROR(CheckNotNull({{"local_socket", local_socket}, {"weight_id", weight_id}}));
  if (!(seconds >= 0)) {
    return InvalidArgument("timeout_seconds is ", seconds, "; use a positive number, or 0");
  }
  if (device == QUANTD_CPU) {
    return absl::FailedPreconditionError("only a GPU can map a weight; load a copy");
  }
  const std::chrono::duration<double> timeout(seconds > 0 ? std::min(seconds, kLongestSeconds)
                                                          : kLongestSeconds);
  return MapOnGpu(device, {local_socket, token != nullptr ? token : "", weight_id,
                           wire::Deadline::clock::now() +
                               std::chrono::ceil<wire::Deadline::duration>(timeout)});
}

absl::StatusOr<WeightRef> Stack(quantd_weight* const* weights, int count) {
  if (count < 2 || count > cuda::kMostStacked) {
    return InvalidArgument("count is ", count, "; stack 2 to ", cuda::kMostStacked, " weights");
  }
  ABSL_RETURN_IF_ERROR(CheckNotNull({{"weights", weights}}));
  std::vector<WeightRef> parts;
  for (const quantd_weight* part : std::span(weights, count)) {
    ABSL_RETURN_IF_ERROR(CheckNotNull({{"one of the weights", part}}));
    parts.push_back(part->weight);
  }
  ABSL_ASSIGN_OR_RETURN(const Quantized outline, OutlineOfStack(parts));
  return parts.front()->device() == QUANTD_CPU ? StackOnCpu(parts, outline)
                                               : StackOnGpu(parts, outline);
}

absl::StatusOr<Call> CallOf(const quantd_weight* weight, const quantd_gemm_args* args) {
  ABSL_RETURN_IF_ERROR(CheckNotNull({{"weight", weight}, {"args", args}}));
  return ReadCall(*weight->weight, *args);
}

absl::StatusOr<Call> CallOf(const quantd_weight* up, const quantd_weight* down,
                            const quantd_moe_args* args) {
  ABSL_RETURN_IF_ERROR(CheckNotNull({{"up", up}, {"down", down}, {"args", args}}));
  return ReadCall(*up->weight, *down->weight, *args);
}

template <typename... Arguments>
quantd_status MeasureWorkspace(size_t* bytes, const Arguments*... arguments) {
  return Guarded([&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(CheckNotNull({{"bytes", bytes}}));
    ABSL_ASSIGN_OR_RETURN(const Call call, CallOf(arguments...));
    ABSL_ASSIGN_OR_RETURN(*bytes, call.x.rows > 0 ? call.weights.front()->WorkspaceBytes(call) : 0);
    return absl::OkStatus();
  });
}

template <typename... Arguments>
quantd_status RunCall(const Arguments*... arguments) {
  return Guarded([&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const Call call, CallOf(arguments...));
    return call.x.rows > 0 ? call.weights.front()->Run(call) : absl::OkStatus();
  });
}

}  // namespace
}  // namespace quantd::library

namespace library = quantd::library;

const char* quantd_last_error() { return library::LastError().c_str(); }

int32_t quantd_gpu_count() { return library::UsableGpuCount(); }

quantd_status quantd_weight_load(const quantd_matrix* matrix, int32_t device,
                                 quantd_weight** weight) {
  return library::Create(weight, [&] { return library::Load(matrix, device); });
}

quantd_status quantd_weight_map(const char* local_socket, const char* token, const char* weight_id,
                                int32_t device, double timeout_seconds, quantd_weight** weight) {
  return library::Create(weight, [&] {
    return library::Map(local_socket, token, weight_id, device, timeout_seconds);
  });
}

quantd_status quantd_weight_stack(quantd_weight* const* weights, int32_t count,
                                  quantd_weight** stack) {
  return library::Create(stack, [&] { return library::Stack(weights, count); });
}

const char* quantd_weight_kernel(const quantd_weight* weight) {
  return weight != nullptr ? weight->weight->kernel().c_str() : "";
}

quantd_status quantd_weight_wait(const quantd_weight* weight) {
  return library::Guarded([&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(library::CheckNotNull({{"weight", weight}}));
    return weight->weight->Wait();
  });
}

void quantd_weight_close(quantd_weight* weight) {
  // A forked child can use neither its parent's GPU nor its link to the daemon.
  if (weight != nullptr &&
      (weight->process == getpid() || weight->weight->device() == QUANTD_CPU)) {
    delete weight;
  }
}

quantd_status quantd_gemm_workspace(const quantd_weight* weight, const quantd_gemm_args* args,
                                    size_t* bytes) {
  return library::MeasureWorkspace(bytes, weight, args);
}

quantd_status quantd_gemm(const quantd_weight* weight, const quantd_gemm_args* args) {
  return library::RunCall(weight, args);
}

quantd_status quantd_moe_workspace(const quantd_weight* up, const quantd_weight* down,
                                   const quantd_moe_args* args, size_t* bytes) {
  return library::MeasureWorkspace(bytes, up, down, args);
}

quantd_status quantd_moe(const quantd_weight* up, const quantd_weight* down,
                         const quantd_moe_args* args) {
  return library::RunCall(up, down, args);
}

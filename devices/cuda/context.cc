#include "devices/cuda/context.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <utility>

#include "formats/status.h"
#include "kernels/cuda/common/block_layout.h"

namespace quantd::cuda {
namespace {

// Freed memory up to this much stays in the pool, so that steady calls never ask the driver.
constexpr uint64_t kPooledBytes = uint64_t{1} << 30;
// Up to this size the driver's own staging is as fast as ours.
constexpr size_t kMostUnpinnedBytes = 64 << 10;

}  // namespace

void DeviceFree::operator()(std::byte* memory) const {
  if (context == nullptr) return;
  cudaSetDevice(context->pool_->ordinal);
  if (context->pool_->handle != nullptr) {
    cudaFreeAsync(memory, context->stream_);
  } else {
    cudaStreamSynchronize(context->stream_);
    cudaFree(memory);
  }
  context->pool_->used_bytes -= size_bytes;
}

Context::Pool::~Pool() {
  if (handle == nullptr) return;
  cudaSetDevice(ordinal);
  cudaMemPoolDestroy(handle);
}

void Context::Pool::LimitSpareMemory() const {
  if (handle == nullptr) return;
  // The threshold counts live memory too, so it has to follow the resident weights.
  uint64_t threshold = used_bytes + kPooledBytes;
  cudaMemPoolSetAttribute(handle, cudaMemPoolAttrReleaseThreshold, &threshold);
}

absl::StatusOr<std::unique_ptr<Context>> Context::Create(int ordinal, bool with_pool) {
  ABSL_RETURN_IF_ERROR(ToStatus(cudaSetDevice(ordinal), "opening the GPU"));
  auto pool = std::make_shared<Pool>();
  pool->ordinal = ordinal;
  if (!with_pool) return Create(std::move(pool), /*urgent=*/true);
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, ordinal};
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaMemPoolCreate(&pool->handle, &properties), "creating a memory pool"));
  // Otherwise one stream could be made to wait for memory that another is about to free.
  int allowed = 0;
  cudaMemPoolSetAttribute(pool->handle, cudaMemPoolReuseAllowInternalDependencies, &allowed);
  return Create(std::move(pool), /*urgent=*/true);
}

absl::StatusOr<std::unique_ptr<Context>> Context::NewStream() const {
  ABSL_RETURN_IF_ERROR(ToStatus(cudaSetDevice(pool_->ordinal), "selecting the GPU"));
  return Create(pool_, /*urgent=*/false);
}

absl::StatusOr<std::unique_ptr<Context>> Context::Create(std::shared_ptr<Pool> pool, bool urgent) {
  std::unique_ptr<Context> context(new Context(std::move(pool)));
  int least = 0;
  int greatest = 0;
  cudaDeviceGetStreamPriorityRange(&least, &greatest);
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaStreamCreateWithPriority(&context->stream_, cudaStreamNonBlocking,
                                            urgent ? greatest : least),
               "creating a stream"));
  return context;
}

Context::~Context() {
  cudaSetDevice(pool_->ordinal);
  if (stream_ != nullptr) cudaStreamSynchronize(stream_);
  for (const Mark& mark : marks_) cudaEventDestroy(mark.event);
  copier_.reset();
  if (kept_ != nullptr) cudaFree(kept_);
  if (stream_ != nullptr) cudaStreamDestroy(stream_);
}

void Context::ReleaseSpareMemory() const {
  if (pool_->handle != nullptr) cudaMemPoolTrimTo(pool_->handle, 0);
}

absl::Status Context::KeepBlocks() {
  void* memory = nullptr;
  ABSL_RETURN_IF_ERROR(ToStatus(cudaMalloc(&memory, kKeptBytes), "taking its scratch memory"));
  kept_ = static_cast<std::byte*>(memory);
  copier_ = std::make_unique<Copier>(stream_);
  return ToStatus(copier_->Open(), "pinning host memory");
}

absl::Status Context::Begin(Lifetime lifetime) {
  ABSL_RETURN_IF_ERROR(BeginUntimed(lifetime));
  pool_->LimitSpareMemory();
  mark_count_ = 0;
  Enter(Stage::kCopyIn);
  return absl::OkStatus();
}

absl::Status Context::BeginUntimed(Lifetime lifetime) {
  kept_free_bytes_ = kept_ != nullptr && lifetime == Lifetime::kOperation ? kKeptBytes : 0;
  used_pool_ = false;
  if (copier_ != nullptr) copier_->Abandon();
  return ToStatus(cudaSetDevice(pool_->ordinal), "selecting the GPU");
}

cudaGraphExec_t Context::Capture(absl::FunctionRef<absl::Status()> enqueue) {
  // The graph's kernels take the priority of the stream that they are captured on.
  int priority = 0;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  if (cudaStreamGetPriority(stream_, &priority) == cudaSuccess &&
      cudaStreamCreateWithPriority(&capturing_, cudaStreamNonBlocking, priority) == cudaSuccess &&
      cudaStreamBeginCapture(capturing_, cudaStreamCaptureModeRelaxed) == cudaSuccess) {
    const bool enqueued = enqueue().ok();
    if (cudaStreamEndCapture(capturing_, &graph) != cudaSuccess || !enqueued ||
        cudaGraphInstantiate(&executable, graph, 0) != cudaSuccess) {
      executable = nullptr;
    }
  }
  if (graph != nullptr) cudaGraphDestroy(graph);
  if (capturing_ != nullptr) cudaStreamDestroy(std::exchange(capturing_, nullptr));
  cudaGetLastError();
  return executable;
}

void Context::Enter(Stage stage) {
  if (mark_count_ == marks_.size()) {
    cudaEvent_t event = nullptr;
    if (cudaEventCreate(&event) != cudaSuccess) return;  // Finish reports a broken device.
    marks_.push_back({event, stage});
  }
  marks_[mark_count_].stage = stage;
  cudaEventRecord(marks_[mark_count_++].event, stream_);
}

absl::Status Context::Finish(Trace& trace) {
  Enter(Stage::kCopyOut);
  ABSL_RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(stream_), "waiting for the GPU"));
  const auto idle_since = std::chrono::steady_clock::now();
  ABSL_RETURN_IF_ERROR(Wait());
  trace.copy_out_seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - idle_since).count();
  const std::array seconds = {&trace.copy_in_seconds, &trace.kernel_seconds,
                              &trace.copy_out_seconds};
  for (size_t i = 1; i < mark_count_; ++i) {
    float milliseconds = 0;
    cudaEventElapsedTime(&milliseconds, marks_[i - 1].event, marks_[i].event);
    *seconds[static_cast<size_t>(marks_[i - 1].stage)] += 1e-3 * milliseconds;
  }
  return ToStatus(cudaGetLastError(), "timing a call");
}

absl::StatusOr<DeviceMemory> Context::Allocate(int64_t size_bytes) {
  if (size_bytes < kept_free_bytes_) {
    kept_free_bytes_ -= RoundUp(size_bytes, kBlockAlignment);
    return DeviceMemory(kept_ + kept_free_bytes_);
  }
  if (!std::exchange(used_pool_, true)) pool_->LimitSpareMemory();
  void* memory = nullptr;
  const int64_t taken = std::max<int64_t>(size_bytes, 1);
  const cudaError_t error = pool_->handle != nullptr
                                ? cudaMallocFromPoolAsync(&memory, taken, pool_->handle, stream_)
                                : cudaMalloc(&memory, taken);
  if (error != cudaSuccess) return ToStatus(error, absl::StrCat("taking ", size_bytes, " bytes"));
  pool_->used_bytes += size_bytes;
  return DeviceMemory(static_cast<std::byte*>(memory), {this, size_bytes});
}

absl::StatusOr<DeviceMemory> Context::AllocateZeros(int64_t size_bytes) {
  ABSL_ASSIGN_OR_RETURN(DeviceMemory memory, Allocate(size_bytes));
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaMemsetAsync(memory.get(), 0, size_bytes, stream()), "clearing memory"));
  return memory;
}

absl::StatusOr<DeviceMemory> Context::Upload(std::span<const std::byte> bytes) {
  ABSL_ASSIGN_OR_RETURN(DeviceMemory memory, Allocate(static_cast<int64_t>(bytes.size())));
  ABSL_RETURN_IF_ERROR(CopyIn(memory.get(), bytes));
  return memory;
}

absl::StatusOr<DeviceMatrix> Context::Upload(const Quantized& matrix) {
  DeviceMatrix uploaded;
  absl::Status status;
  uploaded.view = matrix.View([&](const Tensor& tensor) -> const void* {
    const absl::StatusOr<void*> address = uploaded.memory.Keep(Upload(tensor.bytes()));
    status.Update(address.status());
    return address.value_or(nullptr);
  });
  ABSL_RETURN_IF_ERROR(status);
  return uploaded;
}

absl::Status Context::CopyIn(void* to, std::span<const std::byte> from, Order order) {
  // From pageable memory the copy returns once the bytes are staged.
  return ToStatus(
      copier_ != nullptr && from.size() > kMostUnpinnedBytes
          ? copier_->In(to, from, order)
          : cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyHostToDevice, stream_),
      "copying to the GPU");
}

absl::Status Context::CopyOut(std::span<std::byte> to, const void* from, Order order) {
  return ToStatus(copier_ != nullptr ? copier_->Out(to, from, order)
                                     : cudaMemcpyAsync(to.data(), from, to.size(),
                                                       cudaMemcpyDeviceToHost, stream_),
                  "copying from the GPU");
}

absl::Status Context::AwaitCopiesAside() {
  return copier_ != nullptr ? ToStatus(copier_->Flush(), "copying from the GPU") : absl::OkStatus();
}

absl::Status Context::Wait() {
  ABSL_RETURN_IF_ERROR(AwaitCopiesAside());
  return ToStatus(cudaStreamSynchronize(stream_), "waiting for the GPU");
}

absl::StatusOr<Tensor> Context::Download(const void* source, DType dtype, Shape shape) {
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(dtype, std::move(shape)));
  absl::Status status = CopyOut({tensor.mutable_data<std::byte>(), tensor.bytes().size()}, source);
  status.Update(Wait());
  ABSL_RETURN_IF_ERROR(status);
  return tensor;
}

}  // namespace quantd::cuda

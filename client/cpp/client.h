// The C++ client of quantd. It needs no CUDA, and this header pulls in no gRPC.
//
//   ABSL_ASSIGN_OR_RETURN(const Client client, Client::Connect("127.0.0.1:50051"));
//   ABSL_ASSIGN_OR_RETURN(const PutReply put,
//                         client.QuantizeAndPut({w}, {.scheme = {.name = "w4a16"}}));
//   ABSL_ASSIGN_OR_RETURN(const TensorReply y, client.Gemm(x, put.weight));
//
// Tensor::Wrap makes a tensor of contiguous memory, and FromStrided (strided.h) of any other.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/attached.h"
#include "client/cpp/options.h"
#include "client/cpp/types.h"
#include "formats/placement.h"

namespace quantd::client {

class Connection;

// Whether Get failed because the weight's file in the store is damaged or of a newer format. Such a
// weight exists, and can be deleted or replaced.
inline bool IsUnreadable(const absl::Status& status) {
  return absl::IsDataLoss(status) || absl::IsFailedPrecondition(status);
}

// A connection to a daemon. Copies share it, and any number of threads may call at once.
//
// Tensors of any size may go in and out: large ones travel in chunks through buffers, which are
// deleted afterwards, or with a local socket through shared memory. Inputs are not used after a
// call has returned, and results own their memory, also when the client or the daemon has ended.
// Every operation is safe to retry, and is retried as ClientOptions says. A failure has the code
// and the message of the daemon's gRPC status.
//
// `out` is writable memory of the result's type and shape, which takes the result and is the
// reply's tensor. It may be an input too. A local daemon writes straight into one from Allocate.
// After a failure its elements are undefined.
class Client {
 public:
  // `address` is HOST:PORT or unix:PATH. Unavailable if no daemon answers there.
  static absl::StatusOr<Client> Connect(const std::string& address,
                                        const ClientOptions& options = {});

  // Starts a private daemon, which ends with the last copy of the client, or with this process.
  static absl::StatusOr<Client> StartLocal(const LocalOptions& options = {});

  // Where other clients can reach the same daemon.
  const std::string& address() const;
  // Empty if it has none.
  const std::string& local_socket() const;

  // A tensor for the caller to fill, whose elements are undefined. With a local socket it is in
  // memory that the daemon maps too, if there is room, so that calls need not copy it.
  absl::StatusOr<Tensor> Allocate(DType dtype, Shape shape) const;
  // Under a PlacementScope of this, SafetensorsReader reads into such memory.
  Placement& placement() const;

  absl::StatusOr<ServerInfo> GetServerInfo() const;

  // Each source is a float [N, K]. They share one tensor scale, in the schemes that have one. Or
  // each is [E, N, K], and every expert gets its own.
  absl::StatusOr<QuantizeReply> Quantize(const std::vector<Tensor>& sources,
                                         const QuantizeOptions& options) const;
  // The same for a matrix that need not be in memory: read(first, count) gives those of its rows,
  // on any thread and perhaps more than once. Only where they depend on one another, as under a
  // tensor scale, or to place a refusal, are all read at once.
  using RowReader = absl::FunctionRef<absl::StatusOr<Tensor>(int64_t first, int64_t count)>;
  absl::StatusOr<QuantizeReply> QuantizeRows(DType dtype, int64_t n, int64_t k, RowReader read,
                                             const QuantizeOptions& options) const;
  absl::StatusOr<TensorReply> Dequantize(const Matrix& matrix,
                                         std::optional<DType> dtype = std::nullopt,
                                         const std::optional<Tensor>& out = std::nullopt) const;

  // To and from the layout of another tool, such as "awq". Neither changes a value.
  absl::StatusOr<PackReply> Pack(const Matrix& matrix, std::string_view layout) const;
  absl::StatusOr<UnpackReply> Unpack(const TensorMap& tensors, std::string_view layout,
                                     const UnpackOptions& options = {}) const;

  // x * transpose(matrix) + bias, for x of [..., K].
  absl::StatusOr<TensorReply> Gemm(const Tensor& x, const Matrix& matrix,
                                   const GemmOptions& options = {}) const;
  // Several layers in one call. Biases go in the layers. Of `options`, those of the input are for
  // the first layer, and those of the output for the last.
  absl::StatusOr<TensorReply> Chain(const Tensor& x, const std::vector<Layer>& layers,
                                    const GemmOptions& options = {}) const;
  // The `k` largest values in each row of that product, up to 1024. Ties go to the lower index.
  absl::StatusOr<TopKReply> TopK(const Tensor& x, const Matrix& matrix, int k,
                                 const GemmOptions& options = {}) const;
  // The same over the rows of several weights, which may lie on different devices. Indices count
  // through them in order.
  absl::StatusOr<TopKReply> TopK(const Tensor& x, const std::vector<WeightRef>& weights, int k,
                                 const GemmOptions& options = {}) const;
  // A layer of experts: for each token, the weighted sum of down(activation(up(x))) over its
  // routes. Ids and weights are [..., top], and the id -1 adds nothing.
  absl::StatusOr<TensorReply> Moe(const Tensor& x, const WeightRef& up, const WeightRef& down,
                                  const Tensor& expert_ids, const Tensor& expert_weights,
                                  const MoeOptions& options = {}) const;

  // Makes one weight of the rows of `blocks`, in order, or of their experts if they have any.
  absl::StatusOr<PutReply> Put(const std::vector<Quantized>& blocks,
                               const WeightOptions& options = {}) const;
  // Copies a fetched weight, with its bias unless `options` has one.
  absl::StatusOr<PutReply> Put(const FetchReply& fetched, WeightOptions options = {}) const;
  // The same as Quantize and Put, but the codes never leave the daemon.
  absl::StatusOr<PutReply> QuantizeAndPut(const std::vector<Tensor>& sources,
                                          const QuantizeOptions& quantize,
                                          const WeightOptions& options = {}) const;
  // The same for a matrix too large to have at once: chunk(0) to chunk(count - 1) are its rows, and
  // each is quantized by itself. A retry asks for them again. NVFP4 needs its `tensor_scale` given.
  // The chunks may also be bands of experts, [E, N, K].
  absl::StatusOr<PutReply> PutRows(int64_t count,
                                   absl::FunctionRef<absl::StatusOr<Tensor>(int64_t)> chunk,
                                   const QuantizeOptions& quantize,
                                   const WeightOptions& options = {}) const;

  absl::StatusOr<Weight> Get(const WeightRef& weight) const;
  // The same with its matrix and bias. Give Put the whole reply to keep both.
  absl::StatusOr<FetchReply> Fetch(const WeightRef& weight) const;
  // Brings a weight into this process, on the GPU of that number or on QUANTD_CPU; by default on
  // GPU 0 if there is one. It is mapped where the daemon allows that, and else copied. It needs
  // libquantd_kernels.so.
  absl::StatusOr<Attached> Attach(const WeightRef& weight,
                                  std::optional<int> device = std::nullopt) const;
  // All weights, in the order of their ids.
  absl::StatusOr<std::vector<Weight>> List() const;
  // Also one whose file in the store is damaged.
  absl::Status Delete(const WeightRef& weight) const;

 private:
  explicit Client(std::shared_ptr<const Connection> connection);

  std::shared_ptr<const Connection> connection_;
};

}  // namespace quantd::client

#include "client/cpp/bands.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <mutex>
#include <utility>
#include <vector>

#include "client/cpp/operation.h"
#include "formats/loss_sum.h"
#include "formats/presets.h"
#include "formats/stack.h"
#include "formats/status.h"

namespace quantd::client {
namespace {

// The whole matrix. Each band is copied in as it arrives, while others travel. Thread-safe.
class Assembly {
 public:
  explicit Assembly(int64_t n) : n_(n) {}

  absl::Status Place(const Quantized& band, int64_t first) {
    std::call_once(allocated_, [&] { whole_ = Allocate(band); });
    ABSL_RETURN_IF_ERROR(whole_.status());
    ABSL_RETURN_IF_ERROR(Copy(band.codes, whole_->codes, first));
    for (const auto member : BandedTensors(band)) {
      const std::optional<Tensor>& from = band.*member;
      std::optional<Tensor>& to = (*whole_).*member;
      if (from.has_value() != to.has_value()) return Unlike();
      if (from && to) {
        ABSL_RETURN_IF_ERROR(
            Copy(*from, *to, band.experts > 0 ? first : first >> ScaleRowShift(band.scheme)));
      }
    }
    return absl::OkStatus();
  }

  const Quantized& Whole() const { return *whole_; }

 private:
  // Those that differ from band to band, beside the codes.
  static std::vector<std::optional<Tensor> Quantized::*> BandedTensors(const Quantized& band) {
    std::vector members(kRowTensors.begin(), kRowTensors.end());
    if (band.experts > 0) members.push_back(&Quantized::expert_scales);
    return members;
  }

  static absl::Status Unlike() {
    return absl::InternalError("two bands of one matrix came back in different forms");
  }

  static absl::Status Copy(const Tensor& from, Tensor& to, int64_t first) {
    const int64_t offset = first * (to.size_bytes() / to.dim(0));
    if (from.dtype() != to.dtype() || offset + from.size_bytes() > to.size_bytes()) return Unlike();
    std::ranges::copy(from.bytes(), to.mutable_data<std::byte>() + offset);
    return absl::OkStatus();
  }

  static absl::StatusOr<Tensor> Lengthened(const Tensor& tensor, int64_t rows) {
    Shape shape = tensor.shape();
    shape.front() = rows;
    return Tensor::Zeros(tensor.dtype(), std::move(shape));
  }

  absl::StatusOr<Quantized> Allocate(Quantized like) const {
    (like.experts > 0 ? like.experts : like.n) = n_;
    ABSL_ASSIGN_OR_RETURN(like.codes, Lengthened(like.codes, n_));
    const int64_t scale_rows = like.experts > 0 ? n_ : ScalesShape(like.scheme, n_, like.k).front();
    for (const auto member : BandedTensors(like)) {
      if (std::optional<Tensor>& tensor = like.*member) {
        ABSL_ASSIGN_OR_RETURN(tensor, Lengthened(*tensor, scale_rows));
      }
    }
    return like;
  }

  const int64_t n_;
  std::once_flag allocated_;
  absl::StatusOr<Quantized> whole_;
};

QuantizeLoss MergeLosses(const std::vector<QuantizeReply>& bands) {
  QuantizeLoss total;
  for (const QuantizeReply& band : bands) total = total + band.losses.front();
  return total;
}

// Bands wait for one another, so only the time of the device counts as the daemon's.
RunInfo MergeRuns(const std::vector<QuantizeReply>& bands, double seconds) {
  const RunInfo& first = bands.front().run;
  RunInfo total{.device = first.device, .kernel = first.kernel, .request_id = first.request_id};
  for (const QuantizeReply& band : bands) {
    total.copy_in_seconds += band.run.copy_in_seconds;
    total.kernel_seconds += band.run.kernel_seconds;
    total.copy_out_seconds += band.run.copy_out_seconds;
  }
  total.total_seconds = total.copy_in_seconds + total.kernel_seconds + total.copy_out_seconds;
  total.wire_seconds = std::max(seconds - total.total_seconds, 0.0);
  return total;
}

}  // namespace

int64_t ExpertsPerBand(DType dtype, const Shape& shape, const QuantizeOptions& options,
                       int64_t band_bytes) {
  if (options.hessian || options.g_idx || shape[0] > kMaxExperts) return shape[0];
  const int64_t expert_bytes = std::max<int64_t>(shape[1] * shape[2] * SizeOf(dtype), 1);
  return std::min(shape[0], std::max<int64_t>(band_bytes / expert_bytes, 1));
}

int64_t RowsPerBand(DType dtype, int64_t n, int64_t k, const QuantizeOptions& options,
                    int64_t band_bytes) {
  const absl::StatusOr<Scheme> scheme = ResolveScheme(options.scheme, n, k);
  // gptq would send its hessian with each band.
  if (!scheme.ok() || options.method == "gptq" || scheme->sparsity == Sparsity::kBlock) return n;
  const bool has_tensor_scale =
      TraitsOf(scheme->preset).tensor_scale != Presence::kNever || scheme->group_size == kPerTensor;
  if (has_tensor_scale) return n;
  const int64_t multiple = int64_t{1} << ScaleRowShift(*scheme);
  return std::min(n, std::max<int64_t>(band_bytes / (k * SizeOf(dtype)) / multiple, 1) * multiple);
}

absl::StatusOr<QuantizeReply> QuantizeInBands(const Connection& connection,
                                              Clock::time_point deadline, int64_t n,
                                              int64_t rows_per_band, BandQuantizer quantize) {
  const Clock::time_point start = Clock::now();
  std::vector<QuantizeReply> bands(CeilDiv(n, rows_per_band));
  Assembly assembly(n);
  std::atomic<size_t> next = 0;
  const int connections = connection.options().connections;
  std::vector<std::mutex> uploading(connections);
  const auto work = [&](int index) {
    size_t i = next++;  // A retry goes on from here.
    absl::Status status =
        Retry(connection, RandomToken(), deadline, [&](Operation& operation) -> absl::Status {
          operation.KeepTo(index % connections, uploading[index % connections]);
          for (; i < bands.size(); i = next++) {
            const auto first = static_cast<int64_t>(i) * rows_per_band;
            ABSL_ASSIGN_OR_RETURN(QuantizeReply band,
                                  quantize(operation, first, std::min(rows_per_band, n - first)));
            ABSL_RETURN_IF_ERROR(assembly.Place(band.matrices.front(), first));
            band.matrices.clear();
            bands[i] = std::move(band);
            operation.Recycle();
          }
          return absl::OkStatus();
        });
    if (!status.ok()) next = bands.size();
    return status;
  };
  std::vector<std::future<absl::Status>> workers;
  // Two for each connection, so that it carries one band while the other is rounded. A client with
  // one connection is one of several workers, and holds one band at a time.
  const int at_once = connections > 1 ? 2 * connections : 1;
  for (int index = 1; index < std::min<int64_t>(at_once, std::ssize(bands)); ++index) {
    workers.push_back(std::async(work, index));
  }
  absl::Status status = work(0);
  for (std::future<absl::Status>& worker : workers) status.Update(worker.get());
  ABSL_RETURN_IF_ERROR(status);
  const std::chrono::duration<double> time = Clock::now() - start;
  return QuantizeReply{{assembly.Whole()},
                       {MergeLosses(bands)},
                       MergeRuns(bands, time.count()),
                       bands.front().notes};
}

}  // namespace quantd::client

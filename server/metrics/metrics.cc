#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <fstream>
#include <mutex>
#include <tuple>
#include <utility>

#include "server/metrics/gpu_sensors.h"

namespace quantd::metrics {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Histogram;
using prometheus::Labels;

const std::time_t kStartTime = std::time(nullptr);

// From the fastest kernel to the quantization of a large layer on a CPU.
Histogram::BucketBoundaries TimeBuckets() {
  return {5e-6,  1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 1e-2,
          0.025, 0.05, 0.1,    0.25, 0.5,  1,      2.5,  5,    10,     25,   50};
}

// One token through 4096x4096 is small, through 28672x8192 medium, and 128 tokens through it large.
std::string_view SizeClass(double work) {
  return work <= 0x1p25 ? "small" : work <= 0x1p30 ? "medium" : work <= 0x1p35 ? "large" : "huge";
}

// The series for `key`, made by add() the first time. Asking a family costs several allocations.
template <typename Map, typename Key, typename Add>
auto& Cached(Map& cache, const Key& key, const Add& add) {
  auto found = cache.find(key);
  if (found == cache.end()) found = cache.emplace(key, &add()).first;
  return *found->second;
}

// The figures that others keep, as they are at one scrape.
class Snapshot {
 public:
  void Gauge(const char* name, const char* help, auto value, const Labels& labels = {}) {
    prometheus::BuildGauge().Name(name).Help(help).Register(registry_).Add(labels).Set(
        static_cast<double>(value));
  }
  void Count(const char* name, const char* help, auto value) {
    prometheus::BuildCounter().Name(name).Help(help).Register(registry_).Add({}).Increment(
        static_cast<double>(value));
  }
  std::string Text() const { return prometheus::TextSerializer().Serialize(registry_.Collect()); }

 private:
  prometheus::Registry registry_;
};

void AddSensors(const GpuReadings& gpu, const Labels& labels, Snapshot& out) {
  const auto add = [&](const char* name, const char* help, std::optional<double> value) {
    if (value) out.Gauge(name, help, *value, labels);
  };
  add("quantd_gpu_utilization_ratio", "The share of the time in which a kernel ran on a GPU.",
      gpu.busy_share);
  add("quantd_gpu_memory_utilization_ratio", "The share in which its memory was read or written.",
      gpu.memory_busy_share);
  add("quantd_gpu_power_watts", "The power that a GPU draws.", gpu.power_watts);
  add("quantd_gpu_power_limit_watts", "The power at which it slows down.", gpu.power_limit_watts);
  add("quantd_gpu_temperature_celsius", "The temperature of its die.", gpu.temperature_celsius);
}

void AddDevice(const engine::DeviceStats& device, Snapshot& out) {
  const Labels labels = {{"device", device.info->name}};
  out.Gauge("quantd_device_healthy", "0 once a device is lost.", device.healthy, labels);
  out.Gauge("quantd_queue_depth", "Calls that run on a device or wait for it.", device.queue_depth,
            labels);
  out.Gauge("quantd_device_memory_total_bytes", "All of a device's memory.",
            device.info->memory_total_bytes, labels);
  out.Gauge("quantd_device_memory_budget_bytes", "The most that weights may hold of it.",
            device.budget_bytes, labels);
  out.Gauge("quantd_device_memory_used_bytes", "Device memory that weights and scratch hold.",
            device.memory_used_bytes, labels);
  AddSensors(ReadGpuSensors(device.info->uuid), labels, out);
  for (const std::string& kernel : device.info->disabled_kernels) {
    out.Gauge("quantd_kernel_disabled", "1 for a kernel that failed its check at start-up.", 1,
              {{"device", device.info->name}, {"kernel", kernel}});
  }
}

void AddEngine(const engine::Stats& stats, Snapshot& out) {
  for (const engine::DeviceStats& device : stats.devices) AddDevice(device, out);
  out.Gauge("quantd_weights", "Live weights; with a store, all that it holds.", stats.weights);
  out.Gauge("quantd_weight_bytes", "Host memory that their plain forms hold.", stats.weight_bytes);
  out.Gauge("quantd_buffers", "Live buffers.", stats.buffers);
  out.Gauge("quantd_buffer_bytes", "Host memory that buffers hold.", stats.buffer_bytes);
  out.Count("quantd_weight_misses_total", "Weights loaded from the store.", stats.weight_misses);
  out.Count("quantd_weight_evictions_total", "Weights taken off a device to make room.",
            stats.weight_evictions);
  out.Count("quantd_store_errors_total", "Failed reads and writes of the store.",
            stats.store_errors);
  out.Count("quantd_buffers_expired_total", "Buffers whose lease ran out.", stats.buffers_expired);
}

void AddTenant(const engine::Tenant& tenant, const engine::WeightUsage& weights, Snapshot& out) {
  const Labels labels = {{"caller", tenant.name}};
  const engine::TenantUsage& usage = *tenant.usage;
  out.Gauge("quantd_caller_weights", "The live weights that a caller made.", weights.weights,
            labels);
  out.Gauge("quantd_caller_weight_bytes", "Their size.", weights.bytes, labels);
  out.Gauge("quantd_caller_buffer_bytes", "Host memory that a caller's buffers hold.",
            usage.buffer_bytes.used(), labels);
  out.Gauge("quantd_caller_waiting_calls", "A caller's calls that wait in any queue.",
            usage.waiting_calls.used(), labels);
}

void AddTraffic(const Traffic& traffic, Snapshot& out) {
  out.Gauge("quantd_open_streams", "Open gRPC calls and local links.", traffic.open_streams.load());
  out.Gauge("quantd_running_calls", "Requests being served.", traffic.running_calls.load());
  out.Gauge("quantd_request_bytes", "Host memory that they hold.", traffic.request_bytes.load());
  out.Gauge("quantd_unsent_bytes", "Replies that wait for their callers to read them.",
            traffic.unsent_bytes.load());
  out.Gauge("quantd_segment_bytes", "The part of the buffers' memory that local callers map.",
            traffic.segment_bytes.load());
  out.Gauge("quantd_segment_pinned_bytes", "The part of that which GPUs reach directly.",
            traffic.pinned_bytes.load());
  out.Count("quantd_stalled_streams_total", "Streams ended because their callers stalled.",
            traffic.stalled_streams.load());
}

void AddProcess(Snapshot& out) {
  int64_t pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> resident_pages;
  out.Gauge("process_resident_memory_bytes", "Resident memory.",
            resident_pages * sysconf(_SC_PAGESIZE));
  out.Count("process_cpu_seconds_total", "User and system CPU time.",
            static_cast<double>(std::clock()) / CLOCKS_PER_SEC);
  out.Gauge("process_start_time_seconds", "When the daemon started.", kStartTime);
}

}  // namespace

// The series that calls add to.
class Metrics::Calls {
 public:
  void Record(std::string_view rpc, std::string_view caller, absl::StatusCode code, double seconds,
              bool slow, const engine::RunInfo& run) {
    const std::scoped_lock lock(mutex_);
    RpcSeries& series = SeriesOf(rpc, caller);
    Cached(series.calls, code, [&]() -> Counter& {
      Labels labels = LabelsOf(rpc, caller);
      labels["status"] = absl::StatusCodeToString(code);
      return calls_.Add(labels);
    }).Increment();
    series.duration->Observe(seconds);
    if (slow) series.slow_calls->Increment();

    const auto observe = [&](Histogram*& histogram, const char* stage, double stage_seconds) {
      if (histogram == nullptr) {
        histogram = &stages_.Add({{"rpc", std::string(rpc)}, {"stage", stage}}, TimeBuckets());
      }
      histogram->Observe(stage_seconds);
    };
    if (run.load_seconds > 0) observe(series.load, "load", run.load_seconds);
    if (run.device.empty()) return;
    observe(series.queue, "queue", run.queue_seconds);
    // A call that gave up in the queue would add zeros to the other stages' histograms.
    if (code != absl::StatusCode::kOk) return;
    observe(series.copy_in, "copy_in", run.trace.copy_in_seconds);
    observe(series.kernel, "kernel", run.trace.kernel_seconds);
    observe(series.copy_out, "copy_out", run.trace.copy_out_seconds);
    if (series.kernel_seconds != nullptr) {
      series.kernel_seconds->Increment(run.trace.kernel_seconds / std::max(run.batch_calls, 1));
    }
    if (run.batch_calls > 0) batch_calls_.Observe(run.batch_calls);
    if (!run.scheme.empty()) {
      const std::string_view size = SizeClass(run.work);
      Cached(series.operations, std::tie(run.device, run.scheme, size), [&]() -> Histogram& {
        return operations_.Add({{"rpc", std::string(rpc)},
                                {"device", run.device},
                                {"scheme", std::string(run.scheme)},
                                {"size", std::string(size)}},
                               TimeBuckets());
      }).Observe(seconds);
    }
    if (run.trace.kernel.empty()) return;
    Cached(kernel_series_, std::tie(run.device, run.trace.kernel), [&]() -> Counter& {
      return kernels_.Add({{"device", run.device}, {"kernel", run.trace.kernel}});
    }).Increment();
  }

  std::string Text() const { return prometheus::TextSerializer().Serialize(registry_.Collect()); }

 private:
  struct RpcSeries {
    Histogram* duration;
    Counter* slow_calls;
    Counter* kernel_seconds;  // Null without a caller.
    std::map<absl::StatusCode, Counter*> calls;
    Histogram *load, *queue, *copy_in, *kernel, *copy_out;  // Null until a call has that stage.
    std::map<std::tuple<std::string, std::string_view, std::string_view>, Histogram*, std::less<>>
        operations;
  };

  static Labels LabelsOf(std::string_view rpc, std::string_view caller) {
    Labels labels = {{"rpc", std::string(rpc)}};
    if (!caller.empty()) labels["caller"] = caller;
    return labels;
  }
  RpcSeries& SeriesOf(std::string_view rpc, std::string_view caller) {
    const auto found = rpc_series_.find(std::tie(rpc, caller));
    if (found != rpc_series_.end()) return found->second;
    const Labels labels = LabelsOf(rpc, caller);
    return rpc_series_[{rpc, std::string(caller)}] = {
               &durations_.Add(labels, TimeBuckets()), &slow_calls_.Add(labels),
               caller.empty() ? nullptr : &kernel_seconds_.Add({{"caller", std::string(caller)}})};
  }
  Family<Counter>& Counters(const char* name, const char* help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(registry_);
  }
  Family<Histogram>& Histograms(const char* name, const char* help) {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(registry_);
  }

  prometheus::Registry registry_;
  Family<Histogram>& durations_ =
      Histograms("quantd_rpc_duration_seconds", "Time from the request's arrival to its reply.");
  Family<Histogram>& stages_ =
      Histograms("quantd_stage_duration_seconds", "Time that calls spent in each stage.");
  Family<Histogram>& operations_ = Histograms(
      "quantd_operation_duration_seconds", "Time of successful calls, by device, scheme and size.");
  Histogram& batch_calls_ =
      Histograms("quantd_batch_calls", "For each Gemm, the calls that ran as one with it.")
          .Add({}, Histogram::BucketBoundaries{1, 2, 4, 8, 16, 32, 64});
  Family<Counter>& calls_ = Counters("quantd_calls_total", "Finished calls, by gRPC status.");
  Family<Counter>& slow_calls_ =
      Counters("quantd_slow_calls_total", "Calls that took longer than --slow-call.");
  Family<Counter>& kernels_ =
      Counters("quantd_kernel_calls_total", "Successful calls, by the kernel or codec that ran.");
  Family<Counter>& kernel_seconds_ =
      Counters("quantd_caller_kernel_seconds_total",
               "Time that devices computed for a caller. A batch's is divided among its calls.");

  std::mutex mutex_;  // Guards what follows.
  std::map<std::tuple<std::string_view, std::string>, RpcSeries, std::less<>> rpc_series_;
  std::map<std::tuple<std::string, std::string>, Counter*, std::less<>> kernel_series_;
};

Metrics::Metrics(Sources sources)
    : sources_(std::move(sources)), calls_(std::make_unique<Calls>()) {}

Metrics::~Metrics() = default;

void Metrics::Record(std::string_view rpc, const engine::Tenant* tenant, absl::StatusCode code,
                     double seconds, bool slow, const engine::RunInfo& run) {
  calls_->Record(rpc, tenant == nullptr ? std::string_view() : tenant->name, code, seconds, slow,
                 run);
}

std::string Metrics::Scrape() const {
  Snapshot out;
  out.Gauge("quantd_build_info", "1, with the daemon's version as a label.", 1,
            {{"version", sources_.version}});
  out.Gauge("quantd_serving", "1 while the daemon reports SERVING.", sources_.health.serving());
  for (const auto& [name, value] : sources_.limits) {
    out.Gauge("quantd_limit", "The value of the flag of that name.", value, {{"limit", name}});
  }
  out.Count("quantd_credential_reload_failures_total",
            "Changes to certificates or tokens that could not be taken up.",
            sources_.credentials.reload_failures());
  if (const int64_t expiry = sources_.credentials.certificate_expiry(); expiry != 0) {
    out.Gauge("quantd_tls_certificate_expiry_timestamp_seconds",
              "When the daemon's certificate expires.", expiry);
  }
  AddEngine(sources_.engine.stats(), out);
  for (const engine::Tenant& tenant : sources_.credentials.Tenants()) {
    AddTenant(tenant, sources_.engine.WeightUsageOf(tenant), out);
  }
  if (const tracing::Tracer* tracer = sources_.tracer) {
    out.Count("quantd_traces_exported_total", "Calls whose spans the collector has taken.",
              tracer->exported());
    out.Count("quantd_traces_dropped_total", "Sampled calls whose spans it has not.",
              tracer->dropped());
  }
  AddTraffic(sources_.traffic, out);
  AddProcess(out);
  return calls_->Text() + out.Text();
}

}  // namespace quantd::metrics

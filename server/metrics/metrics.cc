#include "server/metrics/metrics.h"

#include <prometheus/collectable.h>
#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <array>
#include <exception>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace quantd::metrics {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;

// From the fastest kernel to the quantization of a large layer on a CPU.
Histogram::BucketBoundaries Buckets() {
  return {5e-6,  1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 1e-2,
          0.025, 0.05, 0.1,    0.25, 0.5,  1,      2.5,  5,    10,     25,   50};
}

// The series for `key`, made by add() the first time. Asking a family costs several allocations.
template <typename Map, typename Key, typename Add>
auto& Cached(Map& cache, const Key& key, const Add& add) {
  auto found = cache.find(key);
  if (found == cache.end()) found = cache.emplace(key, &add()).first;
  return *found->second;
}

}  // namespace

class Metrics::Collector : public prometheus::Collectable {
 public:
  Collector(const engine::Engine& engine, std::string_view version) : engine_(engine) {
    Gauges("quantd_build_info", "1, with the daemon's version as a label.")
        .Add({{"version", std::string(version)}})
        .Set(1);
    Family<Gauge>& total = Gauges("quantd_device_memory_total_bytes", "All of a device's memory.");
    Family<Gauge>& disabled =
        Gauges("quantd_kernel_disabled", "1 for a kernel that failed its check at start-up.");
    for (const engine::DeviceStats& device : engine.stats().devices) {
      const DeviceInfo& info = *device.info;
      total.Add({{"device", info.name}}).Set(static_cast<double>(info.memory_total_bytes));
      for (const std::string& kernel : info.disabled_kernels) {
        disabled.Add({{"device", info.name}, {"kernel", kernel}}).Set(1);
      }
    }
  }

  void Record(std::string_view rpc, absl::StatusCode code, double seconds,
              const engine::RunInfo& run) {
    const std::scoped_lock lock(mutex_);
    Cached(call_series_, std::pair(rpc, code), [&]() -> Counter& {
      return calls_.Add({{"rpc", std::string(rpc)}, {"status", absl::StatusCodeToString(code)}});
    }).Increment();
    Cached(duration_series_, rpc, [&]() -> Histogram& {
      return durations_.Add({{"rpc", std::string(rpc)}}, Buckets());
    }).Observe(seconds);
    if (run.device.empty()) return;

    const auto observe = [&](std::string_view stage, double stage_seconds) {
      Cached(stage_series_, std::pair(rpc, stage), [&]() -> Histogram& {
        return stages_.Add({{"rpc", std::string(rpc)}, {"stage", std::string(stage)}}, Buckets());
      }).Observe(stage_seconds);
    };
    observe("queue", run.queue_seconds);
    // The zeros of a call that gave up in the queue would flatter the other stages.
    if (code != absl::StatusCode::kOk) return;
    observe("copy_in", run.trace.copy_in_seconds);
    observe("kernel", run.trace.kernel_seconds);
    observe("copy_out", run.trace.copy_out_seconds);
    if (run.trace.kernel.empty()) return;
    Cached(kernel_series_, std::tie(run.device, run.trace.kernel), [&]() -> Counter& {
      return kernels_.Add({{"device", run.device}, {"kernel", run.trace.kernel}});
    }).Increment();
  }

  std::vector<prometheus::MetricFamily> Collect() const override {
    const auto set = [](Family<Gauge>& family, const prometheus::Labels& labels, auto value) {
      family.Add(labels).Set(static_cast<double>(value));
    };
    const engine::Stats stats = engine_.stats();
    for (const engine::DeviceStats& device : stats.devices) {
      const prometheus::Labels labels = {{"device", device.info->name}};
      set(queue_depth_, labels, device.queue_depth);
      set(memory_used_, labels, device.memory_used_bytes);
    }
    set(weights_, {}, stats.weights);
    set(weight_bytes_, {}, stats.weight_bytes);
    set(buffers_, {}, stats.buffers);
    set(buffer_bytes_, {}, stats.buffer_bytes);
    return registry_.Collect();
  }

 private:
  Family<Counter>& Counters(const char* name, const char* help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(registry_);
  }
  Family<Gauge>& Gauges(const char* name, const char* help) {
    return prometheus::BuildGauge().Name(name).Help(help).Register(registry_);
  }
  Family<Histogram>& Histograms(const char* name, const char* help) {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(registry_);
  }

  const engine::Engine& engine_;
  prometheus::Registry registry_;
  Family<Histogram>& durations_ = Histograms("quantd_rpc_duration_seconds",
                                             "Time from the parsed request to the finished reply.");
  Family<Histogram>& stages_ =
      Histograms("quantd_stage_duration_seconds", "Time that calls spent in each stage.");
  Family<Counter>& calls_ = Counters("quantd_calls_total", "Finished calls, by gRPC status.");
  Family<Counter>& kernels_ =
      Counters("quantd_kernel_calls_total", "Successful calls, by the kernel or codec that ran.");
  Family<Gauge>& queue_depth_ =
      Gauges("quantd_queue_depth", "Calls that run on a device or wait for it.");
  Family<Gauge>& memory_used_ =
      Gauges("quantd_device_memory_used_bytes", "Device memory that weights and scratch hold.");
  Family<Gauge>& weights_ = Gauges("quantd_weights", "Live weights.");
  Family<Gauge>& weight_bytes_ =
      Gauges("quantd_weight_bytes", "Host memory that the plain forms of live weights hold.");
  Family<Gauge>& buffers_ = Gauges("quantd_buffers", "Live buffers.");
  Family<Gauge>& buffer_bytes_ = Gauges("quantd_buffer_bytes", "Host memory that buffers hold.");

  std::mutex mutex_;  // Guards what follows.
  std::map<std::pair<std::string_view, absl::StatusCode>, Counter*> call_series_;
  std::map<std::string_view, Histogram*> duration_series_;
  std::map<std::pair<std::string_view, std::string_view>, Histogram*> stage_series_;
  std::map<std::tuple<std::string, std::string>, Counter*, std::less<>> kernel_series_;
};

class Metrics::Endpoint : public prometheus::Exposer {
  using Exposer::Exposer;
};

Metrics::Metrics(const engine::Engine& engine, std::string_view version)
    : collector_(std::make_shared<Collector>(engine, version)) {}

Metrics::~Metrics() = default;

absl::StatusOr<int> Metrics::Serve(const std::string& address) {
  try {
    endpoint_ = std::make_unique<Endpoint>(address);
  } catch (const std::exception& error) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve metrics on ", address, ": ", error.what()));
  }
  endpoint_->RegisterCollectable(collector_);
  return endpoint_->GetListeningPorts().front();
}

void Metrics::Record(std::string_view rpc, absl::StatusCode code, double seconds,
                     const engine::RunInfo& run) {
  collector_->Record(rpc, code, seconds, run);
}

}  // namespace quantd::metrics

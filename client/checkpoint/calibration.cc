#include "client/checkpoint/calibration.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <filesystem>
#include <functional>
#include <future>
#include <nlohmann/json.hpp>
#include <set>
#include <span>
#include <utility>

#include "client/checkpoint/digest.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

// Layers that are on their way to the journal while the model runs on.
constexpr size_t kMostPuts = 16;

bool IsReady(const std::future<absl::Status>& future) {
  return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

// All that settles how a task is rounded.
Json SettingsOf(const Rounding& task) {
  const client::QuantizeOptions& options = task.options;
  return {Describe(task.form),     options.rule,
          options.method,          options.scale_dtype ? Name(*options.scale_dtype) : "",
          options.prune_share,     options.damping,
          options.positive_scales, Name(task.matrices.front().dtype)};
}

// Sources of one call have the Hessian sent and factored once, but would share any tensor scale.
bool CanShareACall(const Rounding& a, const Rounding& b) {
  const Scheme& scheme = a.form.scheme;
  return TraitsOf(scheme.preset).tensor_scale == Presence::kNever &&
         scheme.group_size != kPerTensor && SettingsOf(a) == SettingsOf(b);
}

// None if the task is to have no static scale.
std::optional<float> InputAbsmax(const Rounding& task, const Json& message) {
  const float largest = message.at("input_absmax");
  const bool scales_by_token = CanScaleByToken(task.form, task.matrices.front()) &&
                               HasOutliers(largest, message.at("input_typical"));
  return task.form.static_input && !scales_by_token ? std::optional(largest) : std::nullopt;
}

struct Call {
  std::vector<const Matrix*> matrices;
  client::QuantizeOptions options;
  std::vector<Tensor> targets;
};

struct Result {
  const Matrix* matrix;
  Rounded rounded;
  Tensor floats;
};

absl::StatusOr<std::vector<Result>> MakeCalls(const client::Client& client,
                                              std::vector<Call> calls) {
  std::vector<Result> results;
  for (Call& call : calls) {
    const absl::StatusOr<client::QuantizeReply> reply = client.Quantize(call.targets, call.options);
    ABSL_RETURN_IF_ERROR(Prefixed(Quoted(call.matrices.front()->tensor) + ": ", reply.status()));
    const std::vector<const Matrix*> matrices =
        std::exchange(call, {}).matrices;  // Frees the rest.
    for (size_t i = 0; i < matrices.size(); ++i) {
      ABSL_ASSIGN_OR_RETURN(const client::TensorReply floats,
                            client.Dequantize(reply->matrices[i], matrices[i]->dtype));
      results.push_back(
          {matrices[i],
           {.matrix = reply->matrices[i], .loss = reply->losses[i], .notes = reply->notes},
           floats.tensor});
    }
  }
  return results;
}

class Session {
 public:
  // Without a journal, Python only measures.
  Session(const Work& plan, const Channel& channel, const client::Client& client, Journal* journal)
      : floats_(*plan.floats),
        tasks_(plan.roundings),
        scales_cache_(plan.scales_cache),
        channel_(channel),
        client_(client),
        journal_(journal) {}

  // Returns the last message.
  absl::StatusOr<Json> Run() {
    ABSL_RETURN_IF_ERROR(channel_.Send(MakePlan()));
    for (;;) {
      ABSL_ASSIGN_OR_RETURN(Json message, channel_.Receive());
      const std::string ask = message.at("ask");
      if (ask == "end") {
        ABSL_RETURN_IF_ERROR(AwaitPuts(0));
        return message;
      }
      ABSL_RETURN_IF_ERROR(ask == "begin"    ? Begin(message)
                           : ask == "expand" ? Expand(message)
                           : ask == "recall" ? Recall(message)
                           : ask == "round"  ? Round(message)
                           : ask == "fetch"  ? Fetch()
                                             : Keep(message));
    }
  }

  absl::StatusOr<Calibrated> End(const Json& message) {
    if (seen_.empty()) {
      return InvalidArgument(
          "--calibrate is set, but on text the model runs none of the layers to ",
          "quantize, such as ", Quoted(tasks_.front().matrices.front().layer), "; leave it out");
    }
    result_.tokens = message.at("tokens");
    if (message.at("divergence").is_number()) {
      result_.kept_back_tokens = message.at("kept_back");
      result_.divergence = message.at("divergence").get<double>();
    }
    for (const Json& scale : message.at("cache_scales")) {
      result_.cache_scales.push_back({scale.at("name"), scale.at("beside"), scale.at("value")});
    }
    return result_;
  }

 private:
  bool uses_hessians() const { return tasks_.front().options.method == "gptq"; }

  Json MakePlan() const {
    Json tasks = Json::array();
    for (const Rounding& task : tasks_) {
      Json& matrices = tasks.emplace_back();
      for (const Matrix& matrix : task.matrices) {
        matrices.push_back({{"layer", matrix.layer},
                            {"tensor", matrix.tensor},
                            {"dtype", Name(matrix.dtype)},
                            {"n", matrix.n},
                            {"k", matrix.k},
                            {"expert", matrix.expert},
                            {"first_row", matrix.first_row},
                            {"transposed", matrix.transposed},
                            {"bits", CodeBits(task.form.scheme.preset)}});
      }
    }
    Json tensors = Json::array();
    for (const auto& [name, entry] : floats_.entries()) {
      Json& facts = tensors.emplace_back(Json{{"name", name}});
      if (const Expansion* expansion = floats_.Find(name)) {
        facts.update({{"dtype", Name(expansion->dtype)}, {"shape", entry.shape}});
      }
    }
    // A correction would fill the zeros of a sparse model.
    const bool is_dense = tasks_.front().form.scheme.sparsity == Sparsity::kDense;
    return {{"tasks", tasks},
            {"tensors", tensors},
            {"measures", journal_ == nullptr},
            {"scales_cache", scales_cache_},
            {"hessians", uses_hessians()},
            {"corrects", uses_hessians() && is_dense}};
  }

  absl::Status Begin(const Json& message) {
    Json settings = {QUANTD_VERSION, message.at("windows"), MakePlan(), floats_.source().config()};
    for (const Rounding& task : tasks_) settings.push_back(SettingsOf(task));
    for (const Shard& shard : floats_.source().shards()) {
      std::error_code error;
      settings.push_back(
          std::filesystem::last_write_time(shard.path, error).time_since_epoch().count());
    }
    // Some tools set every file's time to a fixed value.
    for (const auto& [name, entry] : floats_.source().entries()) {
      ABSL_ASSIGN_OR_RETURN(settings.emplace_back(), DigestOfStart(floats_.source(), name));
    }
    return journal_->Select(settings.dump());
  }

  absl::Status Expand(const Json& message) const {
    const Expansion& expansion = floats_.expansions().at(message.at("tensor").get<std::string>());
    for (int64_t expert = 0; expert < std::max<int64_t>(expansion.experts, 1); ++expert) {
      ABSL_ASSIGN_OR_RETURN(const ExpandedMatrix expanded,
                            floats_.Expand(expansion, expert, client_));
      ABSL_RETURN_IF_ERROR(channel_.Send(expanded.matrix));
    }
    return absl::OkStatus();
  }

  std::vector<const Rounding*> TasksOf(const Json& message) const {
    std::vector<const Rounding*> tasks;
    for (const Json& number : message.at("tasks")) tasks.push_back(&tasks_[number.get<size_t>()]);
    return tasks;
  }

  static std::vector<const Matrix*> MatricesOf(std::span<const Rounding* const> tasks) {
    std::vector<const Matrix*> matrices;
    for (const Rounding* task : tasks) {
      for (const Matrix& matrix : task->matrices) matrices.push_back(&matrix);
    }
    return matrices;
  }

  absl::Status Recall(const Json& message) {
    const std::vector<const Matrix*> matrices = MatricesOf(TasksOf(message));
    const auto is_seen = [&](const Matrix* one) { return seen_.contains(one->layer); };
    if (std::ranges::any_of(matrices, is_seen)) {
      ABSL_RETURN_IF_ERROR(AwaitPuts(0));
    }
    const bool found =
        std::ranges::all_of(matrices, [&](const Matrix* one) { return journal_->Has(one->layer); });
    ABSL_RETURN_IF_ERROR(channel_.Send(Json{{"found", found}}));
    if (!found) return absl::OkStatus();
    for (const Matrix* matrix : matrices) {
      ABSL_ASSIGN_OR_RETURN(const Rounded rounded, journal_->Get(matrix->layer));
      ABSL_ASSIGN_OR_RETURN(const client::TensorReply floats,
                            client_.Dequantize(rounded.matrix, matrix->dtype));
      ABSL_RETURN_IF_ERROR(channel_.Send(floats.tensor));
      result_.resumed_layers += seen_.insert(matrix->layer).second ? 1 : 0;
    }
    return absl::OkStatus();
  }

  absl::Status Round(const Json& message) {
    const std::vector<const Rounding*> tasks = TasksOf(message);
    const PlacementScope scope(&client_.placement());
    if (const int64_t k = tasks.front()->form.k; message.at("hessian").get<bool>()) {
      hessian_.reset();
      ABSL_ASSIGN_OR_RETURN(hessian_, channel_.Receive(DType::kFloat32, {k, k}));
    }
    std::vector<Call> calls;
    size_t received = 0;
    for (std::span left(tasks); !left.empty();) {
      size_t count = 1;
      while (count < left.size() && CanShareACall(*left[0], *left[count])) ++count;
      Call& call = calls.emplace_back(Call{MatricesOf(left.first(count)), left[0]->options});
      call.options.hessian = hessian_;
      call.options.input_absmax = InputAbsmax(*left[0], message);
      for (const Matrix* matrix : call.matrices) {
        const int64_t rows = message.at("rows").at(received++);
        ABSL_ASSIGN_OR_RETURN(call.targets.emplace_back(),
                              channel_.Receive(matrix->dtype, {rows, matrix->k}));
      }
      left = left.subspan(count);
    }
    rounds_.push_back(
        std::async(std::launch::async, MakeCalls, std::cref(client_), std::move(calls)));
    return absl::OkStatus();
  }

  absl::Status Fetch() {
    ABSL_ASSIGN_OR_RETURN(fetched_, rounds_.front().get());
    rounds_.pop_front();
    for (const Result& result : fetched_) {
      ABSL_RETURN_IF_ERROR(channel_.Send(result.floats));
    }
    return absl::OkStatus();
  }

  // The daemon's figures are from the corrected weights, and Python's from the source.
  absl::Status Keep(const Json& message) {
    for (size_t i = 0; i < fetched_.size(); ++i) {
      auto& [matrix, rounded, floats] = fetched_[i];
      const Json& errors = message.at("errors").at(i);
      rounded.loss.relative_rms_error = errors.at("relative_rms_error");
      rounded.loss.max_abs_error = errors.at("max_abs_error");
      if (errors.contains("output_error"))
        rounded.output_error = errors["output_error"].get<double>();
      puts_.push_back(std::async(std::launch::async, &Journal::Put, journal_, matrix->layer,
                                 std::move(rounded)));
      seen_.insert(matrix->layer);
    }
    fetched_.clear();
    return AwaitPuts(kMostPuts);
  }

  // Until at most so many are left.
  absl::Status AwaitPuts(size_t most) {
    while (!puts_.empty() && (puts_.size() > most || IsReady(puts_.front()))) {
      ABSL_RETURN_IF_ERROR(puts_.front().get());
      puts_.pop_front();
    }
    return absl::OkStatus();
  }

  const FloatView& floats_;
  const std::span<const Rounding> tasks_;
  const bool scales_cache_;
  const Channel& channel_;
  const client::Client& client_;
  Journal* const journal_;
  std::optional<Tensor> hessian_;
  std::deque<std::future<absl::StatusOr<std::vector<Result>>>> rounds_;
  std::vector<Result> fetched_;
  std::deque<std::future<absl::Status>> puts_;
  std::set<std::string> seen_;
  Calibrated result_;
};

}  // namespace

absl::StatusOr<Calibrated> Calibrate(const Work& plan, const Channel& channel,
                                     const client::Client& client, Journal& journal) {
  Session session(plan, channel, client, &journal);
  ABSL_ASSIGN_OR_RETURN(const Json message, session.Run());
  return session.End(message);
}

absl::StatusOr<Sensitivities> MeasureSensitivities(const Work& plan, const Channel& channel,
                                                   const client::Client& client) {
  ABSL_ASSIGN_OR_RETURN(const Json message, Session(plan, channel, client, nullptr).Run());
  return message.at("sensitivities").get<Sensitivities>();
}

}  // namespace quantd::checkpoint

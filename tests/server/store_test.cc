// The store alone: its files, and what races and crashes leave of it.

#include "server/store/store.h"

#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <random>
#include <set>

#include "absl/strings/str_format.h"
#include "server/store/files.h"
#include "server/store/weight_file.h"
#include "tests/server/engine_fixture.h"
#include "tests/server/scratch_store.h"

namespace quantd::store {
namespace {

using enum absl::StatusCode;
using engine::Matrix;
using testing::Fails;
using testing::Ok;
using testing::SameMatrix;
using testing::SameTensor;
namespace fs = std::filesystem;

constexpr std::chrono::seconds kNoGrace(0);
constexpr std::chrono::hours kLongGrace(1);

// Weight `i` has this id, and Matrix(i).
std::string Id(uint64_t i) { return absl::StrFormat("%032x", i); }

bool GoOn() { return true; }

class StoreTest : public ::testing::Test {
 protected:
  absl::StatusOr<WeightInfo> Put(uint64_t i, const std::string& name = "",
                                 const std::string& request_id = "") {
    const auto put = store.Put({Id(i), name, request_id}, {Matrix(i)}, absl::OkStatus);
    if (!put.ok()) return put.status();
    return put->weight.value();
  }
  absl::Status Read(uint64_t i) { return store.Read({Id(i)}).status(); }
  bool IsLive(uint64_t i) { return Ok(store.Describe(Id(i))).has_value(); }

  // What a writer leaves that dies just after its file is in place.
  void LeaveUnpublished(uint64_t i, const std::string& name, const std::string& request_id = "") {
    ASSERT_TRUE(AddMarker(scratch.path() + "/pending", Id(i)).ok());
    ASSERT_TRUE(
        WriteWeightFile(scratch.FileOf(Id(i)), {Id(i), name, request_id}, {Matrix(i)}).ok());
  }
  // The directory of the only name or request id.
  std::string Only(const std::string& folder) {
    return fs::directory_iterator(scratch.path() + "/" + folder)->path();
  }

  testing::ScratchStore scratch;
  Store store = Ok(Store::Open(scratch.path()));
};

TEST_F(StoreTest, EveryKindOfMatrixComesBackAsItWasPut) {
  uint64_t i = 0;
  for (const reference::MatrixKind& kind : reference::EveryMatrixKind()) {
    WeightTensors tensors{Ok(reference::RandomMatrix(kind, 16, 256, ++i))};
    tensors.bias = engine::Floats({tensors.matrix.n});
    if (kind.scheme.preset == Preset::kNvfp4) tensors.matrix.input_scale = {1.0F / 3, true};
    const WeightInfo put{.id = Id(i),
                         .create_time = std::chrono::system_clock::now(),
                         .replicas = 3,
                         .losses = {{1.0 / 3, 1e-300, 7, 0.1}, {}}};
    Ok(store.Put(put, tensors, absl::OkStatus));
    const WeightInfo info = Ok(store.Describe(put.id)).value();
    const WeightTensors read = Ok(store.Read(info));
    EXPECT_TRUE(SameMatrix(read.matrix, tensors.matrix)) << Describe(kind);
    EXPECT_TRUE(SameTensor(*read.bias, *tensors.bias));
    EXPECT_EQ(info.size_bytes, tensors.size_bytes());
    EXPECT_EQ(info.create_time, put.create_time);
    EXPECT_EQ(info.replicas, 3);
    ASSERT_EQ(info.losses.size(), 2);
    EXPECT_EQ(info.losses[0].relative_rms_error, 1.0 / 3);
    EXPECT_EQ(info.losses[0].source_norm, 0.1);
  }
}

TEST_F(StoreTest, NamesAndIdsNeverBecomePaths) {
  const std::vector<std::string> names = {"../../out", "a/b", ".",
                                          "A",         "a",   std::string(4000, 'x')};
  for (size_t i = 0; i < names.size(); ++i) Ok(Put(i, names[i], names[i]));
  for (size_t i = 0; i < names.size(); ++i) EXPECT_EQ(Ok(store.HolderOfName(names[i])), Id(i));
  EXPECT_EQ(scratch.CountEntries(), 5 * names.size());
  EXPECT_FALSE(Ok(store.Remove("../weights/" + Id(0))));
  for (const std::string& name : names) EXPECT_TRUE(Ok(store.RemoveName(name)));
  EXPECT_EQ(scratch.CountEntries(), 0);
}

TEST_F(StoreTest, ANameRetiresItsOldHolderAndFreesItsRequestId) {
  Ok(Put(2, "up", "first"));
  Ok(Put(1, "up"));
  EXPECT_EQ(Ok(store.Ids()), std::vector{Id(1)});
  EXPECT_FALSE(Ok(store.Remove(Id(2))));
  EXPECT_EQ(Ok(Put(3, "up", "first")).id, Id(3));
  EXPECT_TRUE(Ok(store.Remove(Id(3))));
  EXPECT_EQ(scratch.CountEntries(), 0);
}

TEST_F(StoreTest, AWriterWhoseCallerHasGoneChangesNothing) {
  Ok(Put(1, "up"));
  const auto late = [] { return absl::DeadlineExceededError("late"); };
  EXPECT_TRUE(Fails(store.Put({Id(2), "up", "r"}, {Matrix()}, late).status(), kDeadlineExceeded));
  EXPECT_TRUE(IsLive(1));
  EXPECT_EQ(scratch.CountEntries(), 3);
}

TEST_F(StoreTest, AFullDiskFailsThatWeightAloneAndLeavesNothing) {
  Ok(Put(1, "up"));
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  const rlimit tight{1000, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &tight), 0);
  const absl::Status status = Put(2, "up", "r").status();
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(Fails(status, kResourceExhausted, {Id(2), "--store"}));
  EXPECT_TRUE(IsLive(1));
  EXPECT_EQ(scratch.CountEntries(), 3);
  EXPECT_EQ(Ok(Put(3, "up", "r")).id, Id(3));
}

TEST_F(StoreTest, NoChangeOfOneByteAndNoTruncationGoesUnnoticed) {
  const WeightTensors tensors{Matrix(1, 2), engine::Floats({2})};
  Ok(store.Put({Id(1), "up", "r"}, tensors, absl::OkStatus));
  std::string whole;
  scratch.Edit(Id(1), [&](std::string& bytes) { whole = bytes; });
  const size_t version = whole.find("version\":\"1") + 10;
  for (size_t i = 0; i < whole.size(); ++i) {
    scratch.Edit(Id(1), [&](std::string& bytes) { (bytes = whole)[i] ^= 1 << i % 8; });
    ASSERT_TRUE(absl::IsDataLoss(Read(1)) || (i == version && !Read(1).ok())) << i << Read(1);
    scratch.Edit(Id(1), [&](std::string& bytes) { bytes = whole.substr(0, i); });
    ASSERT_TRUE(Fails(Read(1), kDataLoss, {Id(1), "restore"})) << i;
  }
}

TEST_F(StoreTest, AFileWithRightChecksumsIsStillValidated) {
  WeightTensors tensors{Matrix()};
  tensors.matrix.n *= 2;
  ASSERT_TRUE(WriteWeightFile(scratch.FileOf(Id(1)), {Id(1)}, tensors).ok());
  EXPECT_TRUE(Fails(Read(1), kDataLoss, {"codes"}));
  fs::copy_file(scratch.FileOf(Id(1)), scratch.FileOf(Id(2)));
  EXPECT_TRUE(Fails(store.Describe(Id(2)).status(), kDataLoss, {"holds the weight", Id(1)}));
}

TEST_F(StoreTest, ADirectoryThatCannotBeAStoreIsRefusedByName) {
  Ok(Put(1));
  for (const std::string& path : {scratch.FileOf(Id(1)), scratch.path() + "/absent/store"}) {
    EXPECT_TRUE(
        Fails(Store::Open(path).status(), kFailedPrecondition, {"--store", "cannot create"}));
  }
}

TEST_F(StoreTest, AStoreThatHasGoneIsUnavailableRatherThanEmptyAndComesBackWhole) {
  const WeightInfo named = Ok(Put(1, "up", "r"));
  const WeightInfo unnamed = Ok(Put(2));
  const int64_t entries = scratch.CountEntries();
  for (const std::string& path : {scratch.path(), scratch.path() + "/weights"}) {
    fs::rename(path, path + ".away");
    for (const absl::Status& status :
         {store.IsLive(named).status(), store.IsLive(unnamed).status(),
          store.HolderOfName("up").status(), store.Describe(Id(2)).status(), Read(1),
          store.Ids().status(), store.Remove(Id(2)).status(), store.RemoveName("up").status(),
          Put(3, "up").status()}) {
      EXPECT_TRUE(Fails(status, kUnavailable, {"--store"})) << path;
    }
    store.Sweep(kNoGrace, GoOn).IgnoreError();
    fs::rename(path + ".away", path);
    EXPECT_TRUE(store.Sweep(kNoGrace, GoOn).ok()) << path;  // The failed Put could not clear up.
    EXPECT_TRUE(IsLive(1) && IsLive(2)) << path;
    EXPECT_EQ(scratch.CountEntries(), entries) << path;
  }
}

TEST_F(StoreTest, TheSweepTakesWhatDeadWritersLeftAfterTheGraceAndNothingElse) {
  Ok(Put(1, "up"));
  ASSERT_TRUE(AddMarker(scratch.path() + "/pending", Id(1)).ok());
  LeaveUnpublished(2, "up");
  LeaveUnpublished(3, "", "r");
  ASSERT_TRUE(AddMarker(scratch.path() + "/pending/" + Id(3) + ".claim", Id(3)).ok());
  ASSERT_TRUE(AddMarker(scratch.path() + "/weights", ".quantd-1234.tmp").ok());
  ASSERT_TRUE(AddMarker(scratch.path() + "/weights", "notes.txt").ok());
  EXPECT_FALSE(IsLive(2) || IsLive(3));
  const int64_t entries = scratch.CountEntries();
  EXPECT_TRUE(store.Sweep(kLongGrace, GoOn).ok());
  EXPECT_EQ(scratch.CountEntries(), entries);
  EXPECT_TRUE(store.Sweep(kNoGrace, GoOn).ok());
  EXPECT_TRUE(IsLive(1));
  EXPECT_EQ(scratch.CountEntries(), 4);
}

TEST_F(StoreTest, ACopyWithoutEmptyFilesLosesNoWeightToTheSweepAndReportsThoseNotServed) {
  Ok(Put(1, "up", "first"));
  Ok(Put(2, "", "second"));
  Ok(Put(3));
  LeaveUnpublished(4, "down");
  EXPECT_TRUE(Ok(store.FindUnmarked(GoOn)).empty());
  const std::vector<fs::path> paths(fs::recursive_directory_iterator(scratch.path()), {});
  for (const fs::path& path : paths) {
    if (fs::is_regular_file(path) && fs::is_empty(path)) fs::remove(path);
  }
  Ok(Put(5, "up"));
  EXPECT_TRUE(store.Sweep(kNoGrace, GoOn).ok());
  EXPECT_EQ(Ok(store.Ids()).size(), 5);
  std::vector<std::string> unmarked;
  for (const WeightInfo& info : Ok(store.FindUnmarked(GoOn))) unmarked.push_back(info.id);
  EXPECT_EQ(unmarked, (std::vector{Id(1), Id(2), Id(4)}));
}

// Each round has one descriptor more, so each step in turn is the one that finds none.
TEST_F(StoreTest, WithoutDescriptorsAChangeFailsOnlyIfItHasNotHappened) {
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &before), 0);
  const int first_free = dup(STDERR_FILENO);
  close(first_free);
  int failures = 0;
  const auto succeeds = [&](int spare, const std::function<absl::Status()>& change) {
    const rlimit tight{static_cast<rlim_t>(first_free + spare), before.rlim_max};
    EXPECT_EQ(setrlimit(RLIMIT_NOFILE, &tight), 0);
    const absl::Status status = change();
    setrlimit(RLIMIT_NOFILE, &before);
    failures += status.ok() ? 0 : 1;
    EXPECT_TRUE(status.ok() || Fails(status, kResourceExhausted, {"ulimit -n"})) << status;
    return status.ok();
  };
  uint64_t i = 0;
  for (int spare = 0; spare <= 3; ++spare) {
    for (const std::string name : {"", "up"}) {
      Ok(Put(++i, name, Id(spare) + name));
      const bool removed = succeeds(spare, [&] { return store.Remove(Id(i)).status(); });
      EXPECT_NE(IsLive(i), removed) << spare << name;
    }
    Ok(Put(++i, "up"));
    const bool removed = succeeds(spare, [&] { return store.RemoveName("up").status(); });
    EXPECT_NE(IsLive(i), removed) << spare;
    Ok(Put(++i, "up"));
    const bool replaced = succeeds(spare, [&] { return Put(i + 1, "up", Id(i + 100)).status(); });
    EXPECT_EQ(Ok(store.HolderOfName("up")), Id(replaced ? i + 1 : i)) << spare;
    ++i;
  }
  EXPECT_GE(failures, 4);
  EXPECT_LE(failures, 12);
}

TEST_F(StoreTest, AReplacementThatDiedBeforeRetiringNeverBringsTheOldHolderBack) {
  Ok(Put(1, "up"));
  LeaveUnpublished(2, "up");
  ASSERT_TRUE(AddMarker(Only("names"), "0000000000000002-" + Id(2)).ok());
  EXPECT_FALSE(IsLive(1));
  EXPECT_TRUE(Ok(store.Remove(Id(2))));
  EXPECT_EQ(Ok(store.HolderOfName("up")), std::nullopt);
  EXPECT_TRUE(Ok(store.Ids()).empty());
}

TEST_F(StoreTest, ARetryTakesOverFromAWriterThatDiedBetweenItsRequestIdAndItsName) {
  Ok(Put(1, "up", "r"));
  fs::remove_all(Only("names"));
  ASSERT_TRUE(AddMarker(scratch.path() + "/pending", Id(1)).ok());
  EXPECT_EQ(Ok(store.FindRequest("r")), std::nullopt);
  EXPECT_EQ(Ok(Put(2, "up", "r")).id, Id(2));
  EXPECT_TRUE(store.Sweep(kNoGrace, GoOn).ok());
  EXPECT_EQ(Ok(store.Ids()), std::vector{Id(2)});
}

TEST_F(StoreTest, RacingTriesOfOneRequestMakeOneWeight) {
  for (const std::string name : {"", "up"}) {
    std::vector<std::string> ids(6);
    std::list<std::jthread> writers;
    for (size_t i = 0; i < ids.size(); ++i) {
      writers.emplace_back([&, i] { ids[i] = Ok(Put(i, name, "r")).id; });
    }
    writers.clear();
    EXPECT_EQ(std::set(ids.begin(), ids.end()).size(), 1);
    EXPECT_EQ(Ok(store.Ids()), std::vector{ids[0]});
    EXPECT_TRUE(Ok(store.Remove(ids[0])));
    EXPECT_EQ(scratch.CountEntries(), 0);
  }
}

TEST_F(StoreTest, ANameThatWritersRaceForAlwaysHasAHolderAndEndsWithOne) {
  Ok(Put(0, "up"));
  std::jthread reader([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      ASSERT_TRUE(Ok(store.HolderOfName("up")));
      ASSERT_TRUE(store.Sweep(kLongGrace, GoOn).ok());
    }
  });
  std::list<std::jthread> writers;
  for (int writer = 1; writer <= 4; ++writer) {
    writers.emplace_back([&, writer] {
      for (int i = 0; i < 20; ++i)
        EXPECT_EQ(Put(100 * writer + i, "up").status(), absl::OkStatus());
    });
  }
  writers.clear();
  reader = {};
  EXPECT_EQ(Ok(store.Ids()), std::vector{*Ok(store.HolderOfName("up"))});
  EXPECT_EQ(scratch.CountEntries(), 3);
}

// Step i gives one of three names to weight i, or every seventh time deletes the name.
TEST_F(StoreTest, TwoHundredKillsLoseNoAcknowledgedStepAndLeaveNoFileHalfWritten) {
  const auto name = [](uint64_t step) { return std::to_string(step % 3); };
  const auto outcome = [](uint64_t step) {
    return step % 7 == 0 ? std::nullopt : std::optional(Id(step));
  };
  std::map<std::string, std::optional<std::string>> holders;
  std::mt19937 random(1);
  const engine::Clock::time_point start = engine::Clock::now();
  Ok(Put(1, name(1), Id(1)));
  holders[name(1)] = Id(1);
  const auto step_time = std::min<engine::Clock::duration>(engine::Clock::now() - start,
                                                           std::chrono::milliseconds(50));
  uint64_t step = 2;
  for (int round = 0; round < 200; ++round, ++step) {
    std::array<int, 2> acks{};
    ASSERT_EQ(pipe(acks.data()), 0);
    const pid_t writer = fork();
    ASSERT_GE(writer, 0);
    for (; writer == 0; ++step) {
      if (write(acks[1], "+", 1) != 1) _exit(1);
      const bool ok =
          outcome(step) ? Put(step, name(step), Id(step)).ok() : store.RemoveName(name(step)).ok();
      if (!ok) _exit(1);
    }
    close(acks[1]);
    char byte = 0;
    ASSERT_EQ(read(acks[0], &byte, 1), 1);  // It has started. Each further byte is a finished step.
    std::this_thread::sleep_for(step_time * (random() % 300) / 100);
    int status = 0;
    ASSERT_EQ(kill(writer, SIGKILL), 0);
    ASSERT_EQ(waitpid(writer, &status, 0), writer);
    ASSERT_TRUE(WIFSIGNALED(status));
    for (; read(acks[0], &byte, 1) == 1; ++step) holders[name(step)] = outcome(step);
    close(acks[0]);

    // The step under way happened wholly or not at all.
    if (Ok(store.HolderOfName(name(step))) == outcome(step)) holders[name(step)] = outcome(step);
    for (const auto& [key, id] : holders) ASSERT_EQ(Ok(store.HolderOfName(key)), id) << round;
    for (const std::string& id : Ok(store.Ids())) {
      ASSERT_TRUE(SameMatrix(Ok(store.Read({id})).matrix, Matrix(std::stoull(id, nullptr, 16))));
    }
    if (round % 10 == 9) {
      ASSERT_TRUE(store.Sweep(kNoGrace, GoOn).ok());
    }
  }
  const auto live = std::ranges::count_if(holders, [](const auto& held) { return !!held.second; });
  EXPECT_EQ(scratch.CountEntries(), 5 * live);
}

}  // namespace
}  // namespace quantd::store

// Engines as caches over a store.

#include <sys/inotify.h>

#include <random>

#include "absl/strings/str_format.h"
#include "formats/safetensors.h"
#include "tests/server/engine_fixture.h"
#include "tests/server/scratch_store.h"

namespace quantd::engine {
namespace {

class StoredWeightsTest : public EngineTest {
 protected:
  void SetUp() override { Restart(); }
  void TearDown() override { engine.reset(); }

  // With room for `weights` on each device.
  void Restart(int64_t weights = 100, int devices = 1) {
    options.limits.device_budget = weights * size;
    Start(devices, options);
  }
  // Sets the running engine aside, and starts another on the same store.
  std::unique_ptr<Engine> StartSecond() {
    std::unique_ptr<Engine> first = std::move(engine);
    Restart();
    return first;
  }

  // Weight `i` has the name "i", and Matrix(i).
  void CreateNumbered(int count) {
    for (int i = 0; i < count; ++i) Ok(Create({.name = std::to_string(i)}, Matrix(i)));
  }
  ::testing::AssertionResult Serves(std::string_view name, uint64_t seed) {
    const absl::StatusOr<Tensor> y = Gemm(ByName(name), x);
    if (!y.ok()) return ::testing::AssertionFailure() << y.status();
    Call own;
    return SameTensor(*y, Ok(GemmOn(oracle, Matrix(seed), x, {}, own)));
  }

  static std::vector<std::unique_ptr<Device>> OneCpu() {
    std::vector<std::unique_ptr<Device>> devices;
    devices.push_back(MakeCpuDevice());
    return devices;
  }

  testing::ScratchStore scratch;
  EngineOptions options{.store = scratch.path(), .store_refresh = std::chrono::hours(1)};
  Engine oracle{OneCpu(), {}};
};

TEST_F(StoredWeightsTest, OnlyWhatTheFirstFormatCannotHoldGetsTheSecond) {
  const Scheme spans{.preset = Preset::kMxfp4afp8, .group_size = 32, .input_group_size = 128};
  const Quantized experts = Ok(reference::RandomExperts({{Preset::kNvfp4, 16}}, 3, kN, kK, 1));
  for (const auto& [kept, version] : {std::pair(matrix, "1"),
                                      {experts, "2"},
                                      {Ok(reference::RandomMatrix({spans}, kN, kK, 1)), "2"}}) {
    const Tensor bias = Floats(kept.experts > 0 ? Shape{3, kN} : Shape{kN});
    const std::string id = Ok(Create({.bias = bias}, kept)).id;
    Restart();
    EXPECT_EQ(
        Ok(SafetensorsReader::Open(scratch.FileOf(id))).metadata().at("quantd_format_version"),
        version);
    EXPECT_EQ(Ok(engine->GetWeight(ById(id), call)).experts, kept.experts);
    EXPECT_TRUE(SameMatrix(TensorsOf(id).matrix, kept));
    EXPECT_TRUE(SameTensor(TensorsOf(id).bias.value(), bias));
  }
}

TEST_F(StoredWeightsTest, TheStoreOfFormatVersionOneOpensAndServes) {
  const std::string data = std::getenv("QUANTD_TEST_DATA");
  engine.reset();
  std::filesystem::copy(data + "/store_v1", scratch.path(),
                        std::filesystem::copy_options::recursive);
  Restart();
  const SafetensorsReader expected = Ok(SafetensorsReader::Open(data + "/store_v1.safetensors"));
  const std::vector<Weight> weights = List(/*page_size=*/3);
  ASSERT_EQ(weights.size(), 8);
  for (const Weight& weight : weights) {
    EXPECT_EQ(weight.name, expected.metadata().at(weight.id));
    const WeightKey key = weight.name.empty() ? ById(weight.id) : ByName(weight.name);
    const WeightTensors tensors = Ok(engine->GetTensors(key, call)).second;
    EXPECT_TRUE(SameTensor(Ok(engine->Dequantize(tensors.matrix, DType::kFloat32, call)),
                           Ok(expected.Read(weight.id))));
    const Tensor input = Floats({1, weight.k});
    EXPECT_TRUE(SameTensor(Ok(Gemm(key, input)), Ok(GemmOn(oracle, tensors.matrix, input,
                                                           {.bias = tensors.bias}, call))));
  }
  const Weight repeated = Ok(engine->FindRepeated("request 1", call)).value();
  EXPECT_EQ(repeated.name, "layers/0/größe");
  EXPECT_EQ(repeated.replicas, 2);
  EXPECT_GT(repeated.losses.at(0).relative_rms_error, 0);
  EXPECT_TRUE(SameTensor(*TensorsOf(repeated.id).bias, Ok(expected.Read("bias"))));
  EXPECT_EQ(Ok(engine->GetTensors(ByName("nvfp4"), call)).second.matrix.input_scale,
            (TensorScale{3, true}));
}

TEST_F(StoredWeightsTest, AfterALostDeviceAndARestartAWeightIsLoadedByItsFirstCall) {
  const std::string id = Ok(Create({.name = "w", .request_id = "r"})).id;
  EXPECT_EQ(engine->stats().weight_bytes, 0);
  device->is_lost = true;
  EXPECT_TRUE(Fails(Gemm(ById(id), x).status(), kUnavailable));
  Restart();
  EXPECT_EQ(engine->stats().weights, 1);
  EXPECT_EQ(Ok(engine->FindRepeated("r", call))->id, id);
  EXPECT_EQ(DevicesOf("w"), "");
  for (const bool is_miss : {true, false}) {
    Call own;
    EXPECT_TRUE(GemmOn(*engine, ById(id), x, {}, own).ok());
    EXPECT_EQ(own.run().load_seconds > 0, is_miss);
  }
  EXPECT_TRUE(Serves("w", 1));
  EXPECT_EQ(engine->stats().weight_misses, 1);
}

TEST_F(StoredWeightsTest, TheLeastRecentlyUsedWeightOfAnyDeviceMakesRoom) {
  Restart(2, /*devices=*/2);
  CreateNumbered(4);
  EXPECT_TRUE(Serves("0", 0));
  Ok(Create({.name = "new"}));
  EXPECT_EQ(DevicesOf("1") + "," + DevicesOf("new"), ",1");
  EXPECT_TRUE(Serves("1", 1));
  EXPECT_EQ(DevicesOf("2") + "," + DevicesOf("1"), ",0");
  EXPECT_EQ(engine->stats().weight_evictions, 2);
  EXPECT_EQ(device->memory_used_bytes(), 2 * size);
}

TEST_F(StoredWeightsTest, AWeightTooLargeForAnyDeviceIsNotStoredAndEvictsNothing) {
  Restart(2);
  CreateNumbered(2);
  EXPECT_TRUE(Fails(Create({.name = "0"}, Matrix(1, 3 * kN)).status(), kResourceExhausted));
  EXPECT_EQ(engine->stats().weight_evictions, 0);
  EXPECT_EQ(scratch.CountEntries(), 6);
}

TEST_F(StoredWeightsTest, IdleWeightsMakeRoomWhenAnotherProcessHasTakenTheMemory) {
  CreateNumbered(2);
  device->bytes_of_others = device->info().memory_total_bytes - 2 * size;
  Ok(Create({.name = "new"}));
  EXPECT_EQ(DevicesOf("0") + "," + DevicesOf("1"), ",0");
}

TEST_F(StoredWeightsTest, AMissRestoresAsManyReplicasAsThereAreDevicesFor) {
  Restart(1, /*devices=*/3);
  Ok(Create({.name = "w", .replicas = 3}));
  Restart(1, /*devices=*/2);
  EXPECT_TRUE(Serves("w", 1));
  EXPECT_EQ(DevicesOf("w"), "01");
}

TEST_F(StoredWeightsTest, AMissIsLoadedOnceAndOutlastsTheCallerWhoCausedIt) {
  CreateNumbered(1);
  Restart();
  CancellableCall first;
  std::atomic<bool> has_left = false;
  Blocker loading(*device, [&] {
    EXPECT_TRUE(Fails(GemmOn(*engine, ByName("0"), x, {}, first).status(), kCancelled));
    has_left = true;
  });
  first.cancelled = true;
  Await([&] { return has_left.load(); });
  std::list<std::jthread> callers;
  for (int i = 0; i < 16; ++i) callers.emplace_back([&] { EXPECT_TRUE(Serves("0", 0)); });
  loading.Release();
  callers.clear();
  EXPECT_EQ(engine->stats().weight_misses, 1);
}

TEST_F(StoredWeightsTest, AWeightThatIsEvictedUnderACallKeepsItsMemoryUntilTheCallEnds) {
  Restart(1);
  CreateNumbered(2);
  Blocker busy(*device, [&] { EXPECT_TRUE(Serves("1", 1)); });
  std::jthread other([&] { EXPECT_TRUE(Serves("0", 0)); });
  Await([&] { return engine->stats().weight_evictions == 2; });
  EXPECT_EQ(device->memory_used_bytes(), size);
  busy.Release();
}

TEST_F(StoredWeightsTest, PreloadWarmsItsNamesOrSaysWhichItCannot) {
  CreateNumbered(3);
  Restart(2);
  EXPECT_TRUE(engine->Preload({{"0", "2"}}).ok());
  EXPECT_EQ(DevicesOf("0") + "," + DevicesOf("1") + "," + DevicesOf("2"), "0,,0");
  EXPECT_TRUE(Fails(engine->Preload(std::vector<std::string>{"absent"}), kNotFound, {"absent"}));
  EXPECT_TRUE(Fails(engine->Preload(std::vector<std::string>{"1"}), kResourceExhausted,
                    {"\"1\"", "--device-budget"}));
}

TEST_F(StoredWeightsTest, ADamagedOrNewerFileFailsThatWeightAloneAndCanBeDeletedOrReplaced) {
  const auto damage = [&](const char* name, const std::function<void(std::string&)>& edit) {
    const std::string id = Ok(Create({.name = name})).id;
    scratch.Edit(id, edit);
    return id;
  };
  const std::string torn = damage("torn", [](std::string& bytes) { bytes.resize(100); });
  damage("flipped", [](std::string& bytes) { bytes.back() ^= 1; });
  damage("newer", [](std::string& bytes) { bytes[bytes.find("version\":\"1") + 10] = '3'; });
  CreateNumbered(1);
  Restart();
  EXPECT_TRUE(Fails(Gemm(ByName("torn"), x).status(), kDataLoss, {torn, "truncated"}));
  EXPECT_TRUE(Fails(Gemm(ByName("flipped"), x).status(), kDataLoss, {"checksum"}));
  EXPECT_TRUE(Fails(Gemm(ByName("newer"), x).status(), kFailedPrecondition, {"format version 3"}));
  EXPECT_EQ(engine->stats().store_errors, 3);
  EXPECT_TRUE(Serves("0", 0));
  EXPECT_EQ(List().size(), 2);  // Those whose headers are sound.

  EXPECT_TRUE(engine->DeleteWeight(ById(torn), call).ok());
  EXPECT_TRUE(engine->DeleteWeight(ByName("newer"), call).ok());
  Ok(Create({.name = "flipped"}));
  EXPECT_TRUE(Serves("flipped", 1));
  EXPECT_TRUE(Fails(Gemm(ByName("torn"), x).status(), kNotFound));
  EXPECT_EQ(engine->stats().weights, 2);
}

TEST_F(StoredWeightsTest, AResidentWeightStaysInServiceWhileTheStoreFails) {
  options.store_refresh = {};
  Restart();
  CreateNumbered(1);
  const std::string names = scratch.path() + "/names";
  std::filesystem::rename(names, names + ".away");
  std::filesystem::create_symlink(names, names);  // A loop, which fails every lookup.
  EXPECT_TRUE(Serves("0", 0));
  EXPECT_TRUE(Fails(Gemm(ByName("other"), x).status(), kUnavailable, {"--store"}));
  EXPECT_GE(engine->stats().store_errors, 2);
}

TEST_F(StoredWeightsTest, OwnChangesCountAtOnce) {
  const std::string id = Ok(Create({.name = "w"}, Matrix(1))).id;
  Ok(Create({.name = "w"}, Matrix(2)));
  EXPECT_TRUE(Serves("w", 2));
  EXPECT_TRUE(Fails(Gemm(ById(id), x).status(), kNotFound));
  EXPECT_TRUE(engine->DeleteWeight(ByName("w"), call).ok());
  EXPECT_EQ(device->memory_used_bytes(), 0);
  EXPECT_TRUE(Fails(Gemm(ByName("w"), x).status(), kNotFound));
  EXPECT_TRUE(Fails(engine->DeleteWeight(ByName("w"), call), kNotFound));
  EXPECT_EQ(engine->stats().weight_misses, 0);
}

TEST_F(StoredWeightsTest, AnotherDaemonSeesACreateAtOnceAndAReplaceOrDeleteWithinTheRefreshTime) {
  options.store_refresh = std::chrono::milliseconds(50);
  const std::unique_ptr<Engine> other = StartSecond();
  EXPECT_TRUE(Fails(Gemm(ByName("w"), x).status(), kNotFound));
  const std::string id = Ok(other->CreateWeight({{Matrix(1)}}, {.name = "w"}, call)).id;
  EXPECT_TRUE(Serves("w", 1));

  Ok(other->CreateWeight({{Matrix(2)}}, {.name = "w"}, call));
  std::this_thread::sleep_for(options.store_refresh);
  EXPECT_TRUE(Fails(Gemm(ById(id), x).status(), kNotFound));
  EXPECT_TRUE(Serves("w", 2));

  ASSERT_TRUE(other->DeleteWeight(ByName("w"), call).ok());
  std::this_thread::sleep_for(options.store_refresh);
  EXPECT_TRUE(Fails(Gemm(ByName("w"), x).status(), kNotFound));
  Await([&] { return device->memory_used_bytes() == 0; });
}

TEST_F(StoredWeightsTest, AMissOnAWeightThatWasReplacedElsewhereFindsTheNewHolder) {
  const std::unique_ptr<Engine> other = StartSecond();
  Ok(other->CreateWeight({{Matrix(1)}}, {.name = "w"}, call));
  EXPECT_EQ(DevicesOf("w"), "");
  Ok(other->CreateWeight({{Matrix(2)}}, {.name = "w"}, call));
  EXPECT_TRUE(Serves("w", 2));
}

TEST_F(StoredWeightsTest, ARequestRepeatedToAnotherDaemonChangesNothing) {
  const std::unique_ptr<Engine> other = StartSecond();
  const std::string id = Ok(other->CreateWeight({&matrix, 1}, {.request_id = "r"}, call)).id;
  EXPECT_EQ(Ok(Create({.request_id = "r"})).id, id);
  EXPECT_EQ(List().size(), 1);
  EXPECT_EQ(device->memory_used_bytes(), 0);
}

TEST_F(StoredWeightsTest, TheLimitOnWeightsCountsTheWholeStore) {
  CreateNumbered(2);
  options.limits.max_weights = 2;
  Restart();
  EXPECT_TRUE(Fails(Create().status(), kResourceExhausted, {"--max-weights"}));
  EXPECT_TRUE(Create({.name = "1"}).ok());
}

TEST_F(StoredWeightsTest, CreatesAndDeletesSeldomListAFullStore) {
  for (int i = 0; i < 3200; ++i) std::ofstream(scratch.FileOf(absl::StrFormat("%032x", i))).flush();
  Restart();
  const int watcher = inotify_init1(IN_NONBLOCK);
  ASSERT_GE(inotify_add_watch(watcher, (scratch.path() + "/weights").c_str(), IN_ACCESS), 0);
  int listings = 0;
  const auto count_listing = [&] {
    bool was_listed = false;
    alignas(inotify_event) std::array<char, 4096> events{};
    for (ssize_t size = 0; (size = read(watcher, events.data(), events.size())) > 0;) {
      for (const char* next = events.data(); next < events.data() + size;) {
        const auto* event = reinterpret_cast<const inotify_event*>(next);
        was_listed |= (event->mask & IN_ISDIR) != 0;
        next += sizeof(inotify_event) + event->len;
      }
    }
    listings += was_listed ? 1 : 0;
  };
  for (int i = 0; i < 100; ++i) {
    Ok(Create({.name = "w", .request_id = "r"}));
    count_listing();
    ASSERT_TRUE(engine->DeleteWeight(ByName("w"), call).ok());
    count_listing();
  }
  close(watcher);
  EXPECT_GE(listings, 1);
  EXPECT_LE(listings, 20);  // Two are the count's, and the sweep has a few.
  EXPECT_EQ(engine->stats().weights, 3200);
}

TEST_F(StoredWeightsTest, WeightsWithoutTheirMarkersAreReportedAtTheStart) {
  CreateNumbered(2);
  Restart();
  EXPECT_EQ(engine->stats().store_errors, 0);
  std::filesystem::remove_all(scratch.path() + "/names");
  Restart();
  EXPECT_GT(engine->stats().store_errors, 0);
}

TEST_F(StoredWeightsTest, ARefusedReplacementLetsItsCallerFindAnotherDaemonsHolderAtOnce) {
  const std::unique_ptr<Engine> other = StartSecond();
  const std::string first = Ok(Create({.name = "w"})).id;
  const std::string second =
      Ok(other->CreateWeight({{Matrix(2)}}, {.name = "w", .replaces = first}, call)).id;
  EXPECT_TRUE(
      Fails(Create({.name = "w", .replaces = first}).status(), kFailedPrecondition, {second}));
  EXPECT_TRUE(Serves("w", 2));
}

TEST_F(StoredWeightsTest, ThrashingCallsChainsAndReplacementsNeverFailAndStayWithinTheBudget) {
  constexpr int kWeights = 7;
  options.store_refresh = std::chrono::milliseconds(2);
  Restart(2, /*devices=*/2);
  CreateNumbered(kWeights);
  device->on_operation = [&] { EXPECT_LE(device->memory_used_bytes(), 2 * size); };
  const Tensor row = x.Rows(0, 1);
  std::list<std::jthread> callers;
  for (int seed = 0; seed < 8; ++seed) {
    callers.emplace_back([&, seed] {
      std::mt19937 random(seed);
      for (int step = 0; step < 60; ++step) {
        const uint64_t i = random() % kWeights;
        const std::string name = std::to_string(i);
        const std::string other = std::to_string(random() % kWeights);
        if (random() % 10 == 0) {
          EXPECT_EQ(Create({.name = name, .replicas = 1 + step % 2}, Matrix(i)).status(),
                    absl::OkStatus());
        }
        EXPECT_TRUE(Serves(name, i));
        const Layer both{{ByName(name), ByName(other)}};
        Call own;
        const Tensor y = Ok(engine->Chain({&both, 1}, row, 0, own)).y.Reshaped({2, kN});
        EXPECT_TRUE(SameTensor(y.Rows(0, 1), Ok(GemmOn(oracle, Matrix(i), row, {}, own))));
      }
    });
  }
  callers.clear();
  EXPECT_GT(engine->stats().weight_evictions, 20);
  for (int i = 0; i < kWeights; ++i) {
    EXPECT_TRUE(engine->DeleteWeight(ByName(std::to_string(i)), call).ok());
  }
  Await([&] { return engine->stats().devices[0].budget_used_bytes == 0; });
  EXPECT_EQ(scratch.CountEntries(), 0);
}

}  // namespace
}  // namespace quantd::engine

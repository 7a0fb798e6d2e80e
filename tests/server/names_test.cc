// Names that change hands, in memory and in a store.

#include <set>

#include "tests/server/engine_fixture.h"
#include "tests/server/scratch_store.h"

namespace quantd::engine {
namespace {

// The parameter says whether there is a store.
class NamesTest : public EngineTest, public ::testing::WithParamInterface<bool> {
 protected:
  void SetUp() override {
    const EngineOptions options{.store = GetParam() ? scratch.path() : ""};
    Start(1, options);
    if (!GetParam()) return;
    second = std::move(engine);
    Start(1, options);
  }
  void TearDown() override { engine.reset(); }

  // With a store, another daemon on it.
  Engine& Other() { return second ? *second : *engine; }

  testing::ScratchStore scratch;
  std::unique_ptr<Engine> second;
};

INSTANTIATE_TEST_SUITE_P(WithAStore, NamesTest, ::testing::Bool());

TEST_P(NamesTest, AConditionThatDoesNotHoldChangesNothing) {
  const std::string first = Ok(Create({.name = "w", .replaces = ""})).id;
  EXPECT_TRUE(
      Fails(Create({.name = "w", .replaces = ""}).status(), kFailedPrecondition, {"free", first}));
  const std::string next = Ok(Create({.name = "w", .replaces = first})).id;
  EXPECT_TRUE(
      Fails(Create({.name = "w", .replaces = first}).status(), kFailedPrecondition, {first, next}));
  EXPECT_TRUE(
      Fails(Create({.name = "v", .replaces = next}).status(), kFailedPrecondition, {"no weight"}));
  EXPECT_TRUE(Refused(Create({.replaces = next}).status(), {"replaces", "name"}));
  EXPECT_TRUE(Refused(Create({.name = "w", .replaces = "w"}).status(), {"replaces", "id"}));
  EXPECT_EQ(List().size(), 1);
  EXPECT_EQ(List().at(0).id, next);
  EXPECT_EQ(device->memory_used_bytes(), size);
}

TEST_P(NamesTest, OfRivalsWithOneConditionExactlyOneWins) {
  std::string holder;
  for (int round = 0; round < 20; ++round) {
    std::vector<absl::StatusOr<Weight>> results(4);
    std::list<std::jthread> rivals;
    for (size_t i = 0; i < results.size(); ++i) {
      rivals.emplace_back([&, i] {
        Call own;
        results[i] = (i % 2 == 0 ? *engine : Other())
                         .CreateWeight({&matrix, 1}, {.name = "w", .replaces = holder}, own);
      });
    }
    rivals.clear();
    std::erase_if(results,
                  [](const auto& each) { return absl::IsFailedPrecondition(each.status()); });
    ASSERT_EQ(results.size(), 1) << round;
    holder = Ok(std::move(results[0])).id;
    ASSERT_EQ(List().at(0).id, holder);
    if (round % 3 > 0) continue;
    ASSERT_TRUE(engine->DeleteWeight(ById(std::exchange(holder, "")), call).ok());
  }
}

TEST_P(NamesTest, ARetryOfAReplacementSucceedsAlsoWhenItsWeightHasBeenReplacedSince) {
  const WeightOptions change{
      .name = "w", .request_id = "r", .replaces = Ok(Create({.name = "w"})).id};
  const std::string made = Ok(Create(change)).id;
  EXPECT_EQ(Ok(Other().CreateWeight({&matrix, 1}, change, call)).id, made);
  const std::string later = Ok(Create({.name = "w", .replaces = made})).id;
  EXPECT_EQ(Ok(Other().CreateWeight({&matrix, 1}, change, call)).id, made);
  EXPECT_EQ(List().at(0).id, later);
}

TEST_P(NamesTest, ACallSaysWhichHoldersAnswered) {
  Ok(Create({.name = "a"}));
  const std::string a = Ok(Create({.name = "a"})).id;
  const std::string b = Ok(Create({.name = "b"})).id;
  const Layer layer{{ByName("b"), ByName("a"), ById(b)}};
  Ok(Other().Chain({&layer, 1}, x, 0, call));
  EXPECT_EQ(call.run().weight_ids, (std::vector{b, a, b}));
}

TEST_P(NamesTest, PagesListANameOnceThoughAllAreReplacedBetweenThem) {
  const auto create_all = [&] {
    for (const char* name : {"a", "b", "c", "d", "e", "f", "g"}) {
      Ok(Other().CreateWeight({&matrix, 1}, {.name = name}, call));
    }
  };
  std::multiset<std::string> listed;
  WeightPage page;
  do {
    create_all();
    page = Ok(engine->ListWeights(page.next_token, 2, call));
    for (const Weight& weight : page.weights) listed.insert(weight.name);
  } while (!page.next_token.empty());
  EXPECT_EQ(listed, (std::multiset<std::string>{"a", "b", "c", "d", "e", "f", "g"}));
}

TEST_P(NamesTest, AListHasANameOnceWhileItIsBeingReplaced) {
  for (int i = 0; i < 20; ++i) Ok(Create({.name = std::to_string(i)}));
  std::atomic<int> replacements = 0;
  const std::jthread writer([&](const std::stop_token& stop) {
    for (Call own; !stop.stop_requested(); ++replacements) {
      Ok(Other().CreateWeight({&matrix, 1}, {.name = "7"}, own));
    }
  });
  for (int lists = 0; lists < 100 || replacements < 50; ++lists) {
    ASSERT_EQ(std::ranges::count(List(), "7", &Weight::name), 1);
  }
}

}  // namespace
}  // namespace quantd::engine

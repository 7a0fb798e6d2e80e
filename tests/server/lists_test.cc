// Top-k over a list of weights, which lie on several devices.

#include "formats/stack.h"
#include "tests/server/engine_fixture.h"

namespace quantd::engine {
namespace {

class ListsTest : public EngineTest {
 protected:
  // Each device has room for half of the weights, and no more.
  void CreateList(int count) {
    Start(2, {.limits = {.device_budget = count / 2 * Matrix(1, 13).size_bytes()}});
    std::vector<Quantized> blocks;
    for (int i = 0; i < count; ++i) {
      ids.push_back(Ok(Create({}, blocks.emplace_back(Matrix(i % 3, 13)))).id);
    }
    for (const std::string& id : ids) list.weights.push_back(ById(id));
    whole = Ok(StackRows(blocks));
  }

  std::vector<std::string> ids;
  Layer list;
  Quantized whole;
};

TEST_F(ListsTest, ItGivesTheResultOfOneWeightAndMovesNone) {
  CreateList(40);
  Tensor mask = Ok(Tensor::Zeros(DType::kUInt8, {3, whole.n / 8}));
  for (int64_t i = 0; i < mask.size(); ++i) mask.mutable_data<uint8_t>()[i] = i * 37 % 251;
  for (const Tensor& queries : {x, x.Rows(0, 0), x.Reshaped({1, 3, kK})}) {
    RowOptions rows;
    if (queries.dim(0) == 3) rows.mask = mask;
    for (const int k : {1, 20, 600}) {
      Call own;
      const ChainResult best = Ok(engine->Chain({&list, 1}, queries, k, own, rows));
      const ChainResult expected = Ok(engine->Chain(whole, queries, {}, k, call, rows));
      EXPECT_TRUE(SameTensor(best.y, expected.y));
      EXPECT_TRUE(SameTensor(best.indices.value(), expected.indices.value()));
      EXPECT_EQ(own.run().weight_ids, ids);
      EXPECT_FALSE(own.run().device.empty());
    }
  }
  for (const Weight& weight : List()) EXPECT_EQ(weight.devices.size(), 1);
}

TEST_F(ListsTest, EarlierLayersMakeItsQueries) {
  Start(2);
  const std::string first = Ok(Create({}, Matrix(5, kK))).id;
  ids = {first, Ok(Create({}, Matrix(1))).id, Ok(Create({}, Matrix(2))).id};
  const std::vector<Layer> layers = {{{ById(first)}}, {{ById(ids[1]), ById(ids[2])}}};
  Call own;
  const ChainResult best = Ok(engine->Chain(layers, x, 4, own));
  EXPECT_EQ(own.run().weight_ids, ids);
  EXPECT_TRUE(
      SameTensor(best.y, Ok(engine->Chain({&layers[1], 1}, Ok(Gemm(ById(first), x)), 4, call)).y));
}

TEST_F(ListsTest, OneDeviceWorksWhileAnotherIsBusyAndACallerMayGiveUp) {
  CreateList(2);
  const bool first_is_here = Ok(engine->GetWeight(list.weights[0], call)).devices.at(0) == "0";
  const WeightKey here = list.weights[first_is_here ? 0 : 1];
  const WeightKey there = list.weights[first_is_here ? 1 : 0];
  for (const Layer& order : {Layer{{here, there}}, Layer{{there, here}}}) {
    const Blocker busy(*device, [&] { EXPECT_TRUE(Gemm(here, x).ok()); });
    CancellableCall own;
    std::jthread caller(
        [&] { EXPECT_TRUE(Fails(engine->Chain({&order, 1}, x, 1, own).status(), kCancelled)); });
    AwaitDepth(2);
    Await([&] { return second_device->operations > 1; });
    own.cancelled = true;
    caller.join();
    second_device->operations = 1;
  }
}

TEST_F(ListsTest, WhatDoesNotFitIsRefusedByName) {
  CreateList(2);
  const auto rank = [&](const Layer& layer, const RowOptions& rows = {}, int k = 1) {
    return engine->Chain({&layer, 1}, x, k, call, rows).status();
  };
  EXPECT_TRUE(
      Refused(rank({decltype(Layer::weights)(257, list.weights[0])}), {"has 257", "1 to 256"}));
  EXPECT_TRUE(Refused(rank({list.weights, {}, Nonlinearity::kRelu}), {"an activation"}));
  EXPECT_TRUE(Refused(rank(list, {.mask = Ok(Tensor::Zeros(DType::kUInt8, {2}))}), {"26 rows"}));
  EXPECT_TRUE(Refused(rank(list, {}, -1), {"top_k is -1"}));
  EXPECT_TRUE(Fails(rank({{list.weights[0], ByName("absent")}}), kNotFound));
}

}  // namespace
}  // namespace quantd::engine

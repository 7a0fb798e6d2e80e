// The C header's functions, on the CPU and on a GPU.

#include <array>
#include <functional>

#include "tests/library/caller.h"
#include "tests/support/devices.h"

namespace quantd::testing {
namespace {

using enum DType;

class LibraryTest : public DeviceTest {
 protected:
  static int number() { return GetParam() == "cpu" ? QUANTD_CPU : 0; }

  static absl::Status Check(const Handle& weight, const Quantized& matrix, const Tensor& x,
                            const Tensor& y, const GemmOptions& options = {}) {
    return reference::CheckGemm(matrix, Ok(MakeGemmCall(matrix, x, options)), y,
                                {256, Fp8SumInputs(quantd_weight_kernel(weight.get()))});
  }
};

DType InputOf(const MatrixKind& kind) {
  return IsWideFloat(kind.float_type) ? kind.float_type : kFloat16;
}

TEST_P(LibraryTest, EveryKindIsRightAndFewRowsHaveTheBitsOfTheDaemonsDevice) {
  for (const MatrixKind& kind : EveryMatrixKind()) {
    const Quantized matrix = MatrixOf(kind, 200, 1100);
    const Tensor bias = Gaussian(kFloat32, {matrix.n});
    const Handle weight = Load(matrix, number(), bias);
    Resident resident(device(), matrix, bias);
    for (const int64_t m : {1, 32, 130}) {
      const Tensor x = Gaussian(InputOf(kind), {m, matrix.k});
      const Tensor y = Times(weight, matrix.n, x, number());
      EXPECT_EQ(Check(weight, matrix, x, y, {.bias = bias}), absl::OkStatus()) << Describe(kind);
      EXPECT_TRUE(m > 32 || SameTensor(y, resident.Times(x))) << Describe(kind) << ", M = " << m;
    }
  }
}

TEST_P(LibraryTest, PitchesAndAlignmentChangeNoBitAndNoGapIsWritten) {
  for (const Scheme& scheme : {Scheme{Preset::kW4a16, 128}, {Preset::kW4a8, 128}}) {
    const Quantized matrix = MatrixOf({scheme}, 136, 256);
    const Handle weight = Load(matrix, number());
    Resident resident(device(), matrix);
    for (const DType out : {kFloat16, kFloat32}) {
      const Tensor x = Gaussian(kFloat16, {19, matrix.k});
      const Tensor bias = Gaussian(out, {matrix.n});
      const Tensor expected = resident.Times(x, {.bias = bias, .out_dtype = out, .out_scale = 3});
      for (const Gaps& gaps : {Gaps{},
                               {.start = 1},
                               {.start = 8},
                               {.after_row = 32},
                               {2, 0, 6},
                               {.after_element = 2},
                               {1, 3, 5},
                               {.is_upside_down = true}}) {
        const Placed input(x, number(), gaps);
        const Placed added(bias, number(), gaps);
        Placed y = Blank(out, 19, matrix.n, number(), gaps);
        const quantd_gemm_args args{.x = input.rows(),
                                    .y = y.rows(),
                                    .bias = added.rows(),
                                    .has_out_scale = 1,
                                    .out_scale = 3};
        FailUnlessOk(StatusOf(quantd_gemm(weight.get(), &args)));
        EXPECT_TRUE(SameTensor(y.Read(), expected))
            << gaps.start << " " << gaps.after_element << " " << gaps.after_row;
      }
    }
  }
}

TEST_P(LibraryTest, ResultMayTakeThePlaceOfTheInput) {
  const Quantized matrix = MatrixOf({{Preset::kW4a16, 128}}, 1024, 1024);
  const Handle weight = Load(matrix, number());
  const Tensor x = Gaussian(kFloat16, {300, 1024});
  Placed both(x, number());
  const quantd_gemm_args args{.x = both.rows(), .y = both.rows()};
  FailUnlessOk(StatusOf(quantd_gemm(weight.get(), &args)));
  EXPECT_TRUE(SameTensor(both.Read(), Times(weight, 1024, x, number())));
}

TEST_P(LibraryTest, WorkspaceOfTheStatedSizeIsEnoughAtAnyAlignment) {
  const Quantized matrix = MatrixOf({{Preset::kW4a8, 128}}, 520, 4096);
  const Handle weight = Load(matrix, number());
  const Tensor x = Gaussian(kFloat16, {70, matrix.k});
  const Placed input(x, number(), {.start = 2});
  Placed y = Blank(kFloat16, 70, matrix.n, number());
  quantd_gemm_args args{.x = input.rows(), .y = y.rows()};
  FailUnlessOk(StatusOf(quantd_gemm_workspace(weight.get(), &args, &args.workspace_bytes)));
  EXPECT_EQ(args.workspace_bytes > 0, number() != QUANTD_CPU);
  Placed workspace = Blank(kUInt8, 1, args.workspace_bytes, number(), {.start = 1});
  args.workspace = workspace.rows().data;
  FailUnlessOk(StatusOf(quantd_gemm(weight.get(), &args)));
  EXPECT_EQ(Check(weight, matrix, x, y.Read()), absl::OkStatus());
  const Tensor used = workspace.Read();
  EXPECT_EQ(std::ranges::count(used.bytes(), std::byte{}) < used.size(), number() != QUANTD_CPU);
}

TEST_P(LibraryTest, TopKIsTheDaemonsWithEitherTypeOfIndices) {
  const Quantized matrix = MatrixOf({{Preset::kW4a16, 128}}, 3000, 256);
  const Handle weight = Load(matrix, number());
  const Tensor x = Gaussian(kFloat16, {5, 256});
  Trace trace;
  const auto resident = Ok(device().Load(matrix, std::nullopt, trace));
  const LayerOptions layer{{&matrix}};
  const ChainResult expected =
      Ok(device().Chain(std::array<const ResidentWeight*, 1>{resident.get()},
                        Ok(MakeChainCall({&layer, 1}, x, 7)), absl::OkStatus, trace));
  for (const DType type : {kInt64, kInt32}) {
    const Placed input(x, number());
    Placed y = Blank(kFloat16, 5, 7, number());
    Placed indices = Blank(type, 5, 7, number());
    const quantd_gemm_args args{
        .x = input.rows(), .y = y.rows(), .indices = indices.rows(), .top_k = 7};
    FailUnlessOk(StatusOf(quantd_gemm(weight.get(), &args)));
    EXPECT_TRUE(SameTensor(y.Read(), expected.y));
    const Tensor found = indices.Read();
    for (int i = 0; i < 35; ++i) {
      EXPECT_EQ(type == kInt64 ? found.data<int64_t>()[i] : found.data<int32_t>()[i],
                expected.indices->data<int64_t>()[i]);
    }
  }
}

TEST_P(LibraryTest, StackOfEveryKindIsItsWeightsSideBySideAndOutlivesThem) {
  for (const MatrixKind& kind : EveryMatrixKind()) {
    std::vector<Quantized> matrices;
    std::vector<GemmOptions> options;
    std::vector<Handle> parts;
    std::vector<quantd_weight*> pointers;
    int64_t n = 0;
    for (const int64_t rows : {256, 128, 72}) {
      Quantized& matrix = matrices.emplace_back(Ok(RandomMatrix(kind, rows, 640, rows)));
      if (matrix.tensor_scale) matrix.tensor_scale->value *= static_cast<float>(rows) / 128;
      if (kind.scheme.preset == Preset::kW4a16 && rows == 128) {  // It may need another decoder.
        StoreFloat(kind.float_type, matrix.scales->mutable_data(), 0, 2);
      }
      options.emplace_back();
      if (rows != 128) options.back().bias = Gaussian(kFloat32, {matrix.n});
      pointers.push_back(parts.emplace_back(Load(matrix, number(), options.back().bias)).get());
      n += matrix.n;
    }
    quantd_weight* made = nullptr;
    const absl::Status status = StatusOf(quantd_weight_stack(pointers.data(), 3, &made));
    const Handle stack(made, quantd_weight_close);
    if (number() != QUANTD_CPU && (kind.act_order || kind.scheme.sparsity == Sparsity::kBlock)) {
      EXPECT_TRUE(Fails(status, absl::StatusCode::kFailedPrecondition, {"cannot be stacked"}));
      continue;
    }
    ASSERT_EQ(status, absl::OkStatus()) << Describe(kind);
    parts.clear();
    for (const int64_t m : {3, 140}) {
      const Tensor x = Gaussian(InputOf(kind), {m, matrices[0].k});
      const Tensor y = Times(stack, n, x, number());
      for (int64_t i = 0, first = 0; i < 3; first += matrices[i++].n) {
        const Tensor own = Filled(y.dtype(), m, matrices[i].n, [&](int64_t row, int64_t column) {
          return y.FloatAt(row * n + first + column);
        });
        EXPECT_EQ(Check(stack, matrices[i], x, own, options[i]), absl::OkStatus())
            << Describe(kind) << ", M = " << m << ", weight " << i;
      }
    }
  }
}

TEST_P(LibraryTest, WrongCallIsRefusedByNameAndWritesNothing) {
  const Handle weight = Load(MatrixOf({{Preset::kW4a16, 32}}, 8, 64), number());
  const Placed x(Gaussian(kFloat16, {2, 64}), number());
  Placed y = Blank(kFloat16, 2, 8, number());
  using Args = quantd_gemm_args;
  const std::pair<std::string_view, std::function<void(Args&)>> mistakes[] = {
      {"x.shape is [2, 63]", [](Args& a) { a.x.columns = 63; }},
      {"x.shape is [-1, 64]", [](Args& a) { a.x.rows = -1; }},
      {"x.dtype is 0", [](Args& a) { a.x.dtype = 0; }},
      {"x.dtype is int8", [](Args& a) { a.x.dtype = QUANTD_INT8; }},
      {"x.data is null", [](Args& a) { a.x.data = nullptr; }},
      {"y.shape is [3, 8]", [](Args& a) { a.y.rows = 3; }},
      {"out_dtype is int32", [](Args& a) { a.y.dtype = QUANTD_INT32; }},
      {"count them in bytes", [](Args& a) { a.y.row_pitch = 8; }},
      {"bias.shape is [2, 64]", [](Args& a) { a.bias = a.x; }},
      {"top_k is 1025", [](Args& a) { a.top_k = 1025; }},
      {"mask is set", [](Args& a) { a.mask = a.x; }},
      {"indices.dtype is 0", [](Args& a) { a.top_k = 8; }},
      {"input_scaling is 5", [](Args& a) { a.input_scaling = 5; }},
      {"input_scale is set", [](Args& a) { a.has_input_scale = 1; }}};
  for (const auto& [words, spoil] : mistakes) {
    Args args{.x = x.rows(), .y = y.rows()};
    spoil(args);
    EXPECT_TRUE(Refused(StatusOf(quantd_gemm(weight.get(), &args)), {words}));
  }
  EXPECT_TRUE(Refused(StatusOf(quantd_gemm(weight.get(), nullptr)), {"args is null"}));
  if (number() != QUANTD_CPU) {
    const Placed on_host(Gaussian(kFloat16, {2, 64}), QUANTD_CPU);
    const Args args{.x = on_host.rows(), .y = y.rows()};
    EXPECT_TRUE(
        Refused(StatusOf(quantd_gemm(weight.get(), &args)), {"x is in the memory of the host"}));
  }
  EXPECT_TRUE(SameTensor(y.Read(), Ok(Tensor::Zeros(kFloat16, {2, 8}))));
  const Args no_rows{.x = {nullptr, QUANTD_FLOAT16, 0, 64}, .y = {nullptr, QUANTD_FLOAT16, 0, 8}};
  EXPECT_EQ(quantd_gemm(weight.get(), &no_rows), QUANTD_OK);
}

TEST_P(LibraryTest, WrongMatrixIsRefusedByName) {
  const Quantized good = MatrixOf({{Preset::kW4a16, 32}}, 8, 64);
  using Matrix = quantd_matrix;
  const std::pair<std::string_view, std::function<void(Matrix&)>> mistakes[] = {
      {"scheme.name", [](Matrix& m) { m.scheme = nullptr; }},
      {"sparsity is 7", [](Matrix& m) { m.sparsity = 7; }},
      {"codes is not set", [](Matrix& m) { m.codes = {}; }},
      {"scales is missing", [](Matrix& m) { m.scales = {}; }},
      {"scales.rank is 9", [](Matrix& m) { m.scales.rank = 9; }},
      {"codes is uint8 [8, 32]", [](Matrix& m) { m.n = 9; }},
      {"bias is", [](Matrix& m) { m.bias = m.scales; }}};
  quantd_weight* weight = nullptr;
  for (const auto& [words, spoil] : mistakes) {
    Matrix matrix = MatrixFor(good);
    spoil(matrix);
    EXPECT_TRUE(Refused(StatusOf(quantd_weight_load(&matrix, number(), &weight)), {words}));
  }
  const Matrix matrix = MatrixFor(good);
  EXPECT_NE(quantd_weight_load(&matrix, 99, &weight), QUANTD_OK);
  EXPECT_THAT(quantd_last_error(), ::testing::HasSubstr("GPU 99"));
  EXPECT_EQ(weight, nullptr);
}

QUANTD_TEST_ON_DEVICES(LibraryTest, (std::vector<std::string>{"cpu", "gpu"}));

}  // namespace
}  // namespace quantd::testing

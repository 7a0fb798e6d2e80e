// Other tools' packed tensors, multiplied on every device, against the products in their files.

#include "tests/formats/vectors.h"

#include <cmath>

#include "tests/kernels/fixture.h"
#include "tests/support/devices.h"

namespace quantd::testing {
namespace {

class VectorGemmTest : public DeviceTest {};

struct Golden {
  const char* vector;
  const char* layout;
  const char* scheme = "";
  std::optional<InputScaling> input_scaling;
};

constexpr Golden kGoldens[] = {
    {"awq_channel", "awq"},
    {"awq_g128", "awq"},
    {"awq_g32", "awq"},
    {"awq_raw_f32", "awq"},
    {"gptq4_sym_g128", "gptq"},
    {"gptq4_sym_actorder", "gptq"},
    {"gptq4_asym_v1", "gptq"},
    {"gptq4_asym_v1_wrap", "gptq"},
    {"gptq4_asym_v2", "gptq_v2"},
    {"marlin_channel", "marlin"},
    {"marlin_g128", "marlin"},
    {"ct_int4_sym_g128", "compressed_tensors"},
    {"ct_int4_asym_actorder", "compressed_tensors"},
    {"qqq_channel", "qqq"},
    {"qqq_g128", "qqq"},
    {"f8i4_channel", "fastdeploy"},
    {"f8i4_g128", "fastdeploy"},
    {"nvfp4_modelopt_f16", "modelopt"},
    {"nvfp4_modelopt_bf16", "modelopt"},
    {"nvfp4_ct", "compressed_tensors", "nvfp4a16"},
    {"sparse24_f16", "cutlass_24"},
    {"sparse24_int8", "cutlass_24"},
    {"marlin24_channel", "marlin_24"},
    {"marlin24_g128", "marlin_24"},
    {"bsr_f16", "bsr"},
    {"bsr_int8", "bsr"},
    {"ct_int8_w8a8", "compressed_tensors", "", InputScaling::kCompressedTensors},
    {"gptq8_sym_channel", "gptq"},
    {"gptq8_asym_v2", "gptq_v2"},
    {"ct_int8_packed_channel", "compressed_tensors"},
    {"marlin24_8bit_g128", "marlin_24"},
    {"ct_fp8_channel", "compressed_tensors", "", InputScaling::kCompressedTensors},
    {"fp8_block", "fp8"},
    {"mxfp4_floor", "mxfp4"},
    {"mxfp4_ct", "compressed_tensors"},
};

TEST_P(VectorGemmTest, ProductIsThatOfTheFile) {
  for (const Golden& golden : kGoldens) {
    SCOPED_TRACE(golden.vector);
    const Vector vector = LoadVector(golden.vector);
    const Tensor& x = vector["x"];
    const Tensor& expected = vector["y"];
    const Shape shape = {expected.dim(1), x.dim(1)};
    Resident weight(device(),
                    Ok(Unpack(vector.tensors, golden.layout, shape, {golden.scheme})).matrix);
    GemmOptions options{.out_dtype = DType::kFloat32, .input_scaling = golden.input_scaling};
    if (vector.Has("bias")) options.bias = vector["bias"];
    const Tensor y = weight.Times(x, options);

    const QuantizedView w = weight.matrix().View();
    const GemmCall call = Ok(MakeGemmCall(weight.matrix(), x, options));
    const reference::Activations operands = reference::QuantizeActivations(call);
    for (int64_t i = 0; i < y.size(); ++i) {
      const reference::WeightRow row(w, i % w.n);
      const reference::Exact exact = reference::GemmElement(call, operands, i / w.n, row);
      // The file's own rounding to float32, and for nvfp4a16 that of its weights to bfloat16.
      const double of_file = w.scheme.preset == Preset::kNvfp4a16
                                 ? 0x1p-9 * exact.magnitude
                                 : 0x1p-22 * exact.magnitude + 0x1p-24 * std::fabs(exact.value);
      ASSERT_NEAR(y.FloatAt(i), expected.FloatAt(i),
                  reference::Tolerance(exact, call, Fp8SumInputs(weight.kernel())) + of_file)
          << i;
    }
  }
}

QUANTD_TEST_ON_DEVICES(VectorGemmTest, TestDeviceNames());

}  // namespace
}  // namespace quantd::testing

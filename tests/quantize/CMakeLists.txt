find_package(hwy CONFIG REQUIRED)

quantd_test(quantize_test
  agreement_test.cc
  fixture.cc
  level_divider_test.cc
  method_test.cc
  own_rule_test.cc
  placement_test.cc
  plan_test.cc
  vectors_test.cc
  DEPS
  quantd_test_vectors
  hwy::hwy)

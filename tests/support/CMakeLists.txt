quantd_library(quantd_test_support
  matchers.cc
  DEPS
  quantd_formats
  GTest::gmock)

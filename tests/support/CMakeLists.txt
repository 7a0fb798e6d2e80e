quantd_library(quantd_test_support
  devices.cc
  matchers.cc
  DEPS
  quantd_devices
  GTest::gmock)

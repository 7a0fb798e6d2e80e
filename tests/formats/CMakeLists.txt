quantd_library(quantd_test_vectors
  vectors.cc
  DEPS
  quantd_formats)

quantd_test(formats_test
  basics_test.cc
  golden_test.cc
  layout_test.cc
  plain_form_test.cc
  safetensors_test.cc
  samples.cc
  DEPS
  quantd_test_vectors)

quantd_library(quantd_test_vectors
  vectors.cc
  DEPS
  quantd_formats)

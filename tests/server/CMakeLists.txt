quantd_test(server_test
  buffer_test.cc
  engine_test.cc
  pool_test.cc
  DEPS
  quantd_engine)

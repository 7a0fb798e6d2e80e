quantd_test(client_test
  client_test.cc
  plan_test.cc
  DEPS
  quantd_checkpoint
  quantd_kernels)
add_dependencies(client_test quantd)

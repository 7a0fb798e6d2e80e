quantd_test(client_test
  client_test.cc
  load_test.cc
  plan_test.cc
  DEPS
  quantd::kernels
  quantd_load
  quantd_checkpoint
  quantd_devices)
add_dependencies(client_test quantd)

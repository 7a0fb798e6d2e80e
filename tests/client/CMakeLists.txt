quantd_test(client_test
  client_test.cc
  load_test.cc
  local_link_test.cc
  plan_test.cc
  segments_test.cc
  DEPS
  quantd_load
  quantd_checkpoint
  quantd_devices
  quantd_client
  quantd::kernels)
add_dependencies(client_test quantd)

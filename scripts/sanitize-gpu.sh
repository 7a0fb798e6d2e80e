#!/usr/bin/env bash
# sanitize-gpu.sh BIN_DIR [TOOL] runs the GPU's tests under compute-sanitizer's memcheck and racecheck,
# or only under one of them.
set -uo pipefail
bin=$1 tools=${2:-memcheck racecheck} log=$(mktemp -d)

# start NAME PROGRAM FILTER. Some tests provoke errors of CUDA's API, and check them.
start() {
  {
    compute-sanitizer --tool "$tool" --report-api-errors no --error-exitcode 1 \
      "$bin/$2" --gtest_brief=1 --gtest_filter="$3" || touch "$log/.failed"
  } &>"$log/$tool-$1" &
}

memcheck() {
  local device
  for device in gpu gpu_as_sm80 gpu_as_sm89 gpu_plain; do
    start "$device" kernels_test "*/$device"
  done
  start rest kernels_test '-*/gpu*'
  start quantize quantize_test '*'
  start library library_test '*'
}

# It is far slower, so it gets fewer tests. With --kernel-name it faults in sm90 kernels that it skips.
# Most of its time goes to the check of every kernel when a device opens, so each process opens one.
racecheck() {
  start own kernels_test '*AnyShapeIsRight/gpu:*Fp8*/gpu:*TopKIsTheStart*/gpu'
  QUANTD_FORCE_ARCH=sm89 start sm89 kernels_test '*AnyShapeIsRight/gpu'
  # A weight with stream-K. The tests with many threads are left to memcheck: this tool loses track
  # of their launches, and sees only races within a block.
  start streams library_test '*GraphKeepsItsWeight*'
  start quantize quantize_test '*PoorHessians*/gpu:*MseLoses*/gpu'
}

for tool in $tools; do
  case $tool in
    memcheck) memcheck ;;
    racecheck) racecheck ;;
    *) echo "$0: \"$tool\" is no tool; use memcheck or racecheck" >&2 && exit 2 ;;
  esac
  wait
done

tail -v -n 50 "$log"/*
status=0
[[ ! -e $log/.failed ]] || status=1
rm -r "$log"
exit $status

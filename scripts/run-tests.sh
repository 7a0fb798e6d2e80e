#!/usr/bin/env bash
# Runs the suite of a package made with --with-tests, slow tests included, on the host's python3.
#
#   ./run-tests                     everything
#   ./run-tests cpp [ARGS...]       the GoogleTest programs, with ARGS
#   ./run-tests python [ARGS...]    pytest, with ARGS
#   ./run-tests sanitizer [TOOL]    the GPU's tests under compute-sanitizer
#   ./run-tests demo [MODEL]        the demo
#   ./run-tests soak [ARGS...]      five minutes of mixed load from 64 clients
#   ./run-tests jobs [ARGS...]      the benchmark of whole jobs beside PyTorch
#   ./run-tests calls [ARGS...]     the benchmark of what a call costs
#   ./run-tests convert [ARGS...]   that of Quantize and Dequantize on a GPU
#   ./run-tests cpu [ARGS...]       that of the CPU device
#   ./run-tests checkpoint [ARGS...]  that of quantctl on a model of 16 GB, beside cp
#   ./run-tests calibration [ARGS...]  that of quantctl with --calibrate
set -uo pipefail
top=$(cd "$(dirname "$0")" && pwd)
export PATH=$top/bin:$PATH QUANTD_TEST_DATA=$top/tests/data
export PYTHONPATH=$top/client/python${PYTHONPATH:+:$PYTHONPATH}

run_cpp() {
  local program log status=0
  log=$(mktemp -d)
  for program in "$top"/bin/*_test; do
    { "$program" --gtest_brief=1 "$@" || touch "$log/.failed"; } &>"$log/${program##*/}" &
  done
  wait
  tail -v -n 200 "$log"/*
  [[ ! -e $log/.failed ]] || status=1
  rm -r "$log"
  return $status
}

run_python() {
  local options=(-m "")
  if python3 -c 'import xdist' 2>/dev/null; then
    options+=(-n "$((($(env -u OMP_NUM_THREADS nproc) + 1) / 2))" --maxschedchunk 1)
  fi
  python3 -m pytest "$top/tests/python" "${options[@]}" "$@"
}

case ${1-} in
  cpp) run_cpp "${@:2}" ;;
  python) run_python "${@:2}" ;;
  sanitizer) "$top/scripts/sanitize-gpu.sh" "$top/bin" "${@:2}" ;;
  demo) python3 "$top/client/examples/demo.py" "${@:2}" ;;
  soak) PYTHONPATH=$top/tests/python:$PYTHONPATH python3 "$top/tests/system/soak.py" "${@:2}" ;;
  jobs) PYTHONPATH=$top/bench:$PYTHONPATH python3 -m jobs "${@:2}" ;;
  calls) quantd_call_bench "${@:2}" ;;
  convert) quantd_convert_bench "${@:2}" ;;
  cpu) python3 "$top/bench/cpu.py" "${@:2}" ;;
  checkpoint | calibration) python3 "$top/bench/$1.py" "${@:2}" ;;
  "")
    "$0" cpp
    cpp_status=$?
    "$0" python && exit $cpp_status
    ;;
  *) sed -n 's/^#   //p' "$0" >&2 && exit 2 ;;
esac

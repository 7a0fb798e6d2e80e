# shellcheck shell=bash
# The slow checks of ./dev test --full, one function each. Sourced by ./dev.

: "${root:?}"
# shellcheck disable=SC2034
all_checks=(slow gpu sanitize tsan fuzz architectures system go soak packages image loaders)

check_slow() {
  build "$(local_archs)"
  python -m pytest "$root/tests/python" -m slow
}

check_gpu() {
  local archs
  archs=$(local_archs)
  if [[ $archs == none ]] || ! command -v compute-sanitizer >/dev/null; then
    say "skipping compute-sanitizer, which needs a GPU and NVIDIA's toolkit on PATH"
    return
  fi
  build "$archs"
  QUANTD_TEST_DATA=$root/tests/data "$root/scripts/sanitize-gpu.sh" "${build_dir:?}/bin"
}

check_sanitize() {
  build sanitize
  run_ctest
}

check_tsan() {
  build tsan server_test
  run_ctest --tests-regex '^server_test$'
}

# Each corpus is kept, so a run goes on from the last. An input that fails is saved beside it.
check_fuzz() {
  local name corpus options
  build fuzz fuzz_{codecs,requests,safetensors}
  for name in codecs requests safetensors; do
    corpus=$build_dir/corpus/$name
    mkdir -p "$corpus"
    options=(-max_len=128 -len_control=0)
    if [[ $name == safetensors ]]; then
      options=("-dict=$root/tests/fuzz/safetensors.dict" "$root/tests/fuzz/seeds/safetensors")
    fi
    say "fuzzing $name"
    "fuzz_$name" "$corpus" "${options[@]}" -max_total_time="${QUANTD_FUZZ_SECONDS:-10}" \
      -timeout=60 -artifact_prefix="$corpus-" -verbosity=0 -print_funcs=0 -print_final_stats=1
  done
}

check_architectures() {
  build all
  run_ctest --label-regex machine-code
}

# These run on the CPU, so that any number of daemons fit.
check_system() {
  build "$(local_archs)" quantd quantd_puppet
  add_tools
  QUANTD_DEVICES=cpu python -m pytest "$root/tests/system" -n 2 --dist loadfile \
    --ignore "$root/tests/system/test_image.py" --ignore "$root/tests/system/test_go.py"
}

check_go() {
  build "$(local_archs)" quantd
  add_tools
  add_go
  QUANTD_DEVICES=cpu python -m pytest "$root/tests/system/test_go.py"
}

check_soak() {
  build "$(local_archs)" quantd
  PYTHONPATH=$root/tests/python:$PYTHONPATH \
    python "$root/tests/system/soak.py" --seconds "${QUANTD_SOAK_SECONDS:-30}"
}

# The checks of one run share their packages.
package_once() {
  [[ -e $shared/packaged ]] || dev_package --arch "${QUANTD_CUDA_ARCHS:-all}"
  touch "$shared/packaged"
  enter_environment
}

check_packages() {
  package_once
  add_wheels
  build client
  QUANTD_WHEELS_PYTHON=${wheels_python:?} python -m pytest "$root/tests/packages"
}

check_image() {
  package_once
  add_tools
  python -m pytest "$root/tests/system/test_image.py"
}

check_loaders() {
  build "$(local_archs)" quantd quantctl quantd_kernels_library
  add_loaders
  "${loaders_python:?}" -m pytest "$root/tests/loaders"
  "$loaders_python" -m pytest "$root"/tests/python/test_{arrays,attach*,calibrate,docs,torch*}.py
}

# The part of `loaders` that CI runs.
check_quick_loaders() {
  build "$(local_archs)" quantd quantctl
  add_loaders
  "${loaders_python:?}" -m pytest "$root/tests/loaders" -m quick
}

# run_checks CHECK... runs each in a shell of its own, and fails at the end if any did.
run_checks() {
  local check start status results=() failed=0 shared
  shared=$(mktemp -d)
  for check in "$@"; do
    say "check: $check"
    start=$SECONDS
    # Within `if` or `||` a shell would not stop at the first error.
    set +e
    (set -e; "check_$check")
    status=$?
    set -e
    if ((status == 0)); then status="done"; else status=FAILED failed=1; fi
    results+=("$(printf '%-14s %s in %d s' "$check" "$status" $((SECONDS - start)))")
  done
  rm -r "$shared"
  printf '%s\n' "${results[@]}"
  return $failed
}

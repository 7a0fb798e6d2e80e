# shellcheck shell=bash
# Chooses what to build, and builds it. Sourced by ./dev.
#
# A flavour is `none` (no CUDA), `all`, a list of compute capabilities such as 80,90, or one of the
# presets `client`, `sanitize`, `tsan` and `fuzz`.

: "${root:?}"

# Prints the flavour for this machine. QUANTD_CUDA_ARCHS overrides it.
local_archs() {
  if [[ ${QUANTD_CUDA_ARCHS-} ]]; then
    echo "$QUANTD_CUDA_ARCHS"
    return
  fi
  local found usable
  found=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) || found=
  usable=$(tr -d '. ' <<<"$found" | sed -nE '/^(8|9|10|12)[0-9]$/p' | sort -nu | paste -sd,)
  if [[ $found && ! $usable ]]; then
    say "no kernels exist for compute capability ${found//$'\n'/, }; using the CPU"
  fi
  echo "${usable:-none}"
}

build_dir_of() {
  case $1 in
    none) echo "$root/build/cpu" ;;
    client | sanitize | tsan | fuzz) echo "$root/build/$1" ;;
    *) echo "$root/build/cuda-${1//[^a-z0-9]/-}" ;;
  esac
}

# use_build FLAVOUR puts its programs on PATH. Those without CUDA refuse to start beside a GPU, unless
# it is hidden.
use_build() {
  PATH=$(build_dir_of "$1")/bin:$PATH
  case $1 in none | sanitize | tsan | fuzz) export CUDA_VISIBLE_DEVICES= ;; esac
}

# job_count [RESERVED_GIB] prints how many compilers of 2 GiB each this machine can run at once.
job_count() {
  local gib limit jobs
  gib=$(awk '/^MemAvailable/ { print int($2 / 1048576) }' /proc/meminfo)
  limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null) || true
  if [[ $limit =~ ^[0-9]+$ ]] && ((limit >> 30 < gib)); then gib=$((limit >> 30)); fi
  jobs=$(((gib - ${1:-0}) / 2))
  ((jobs <= $(nproc))) || jobs=$(nproc)
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((jobs < 1 ? 1 : jobs))}"
}

# build FLAVOUR [TARGET...] sets build_dir, and puts its programs on PATH.
build() {
  local flavour=$1 options reserved=0
  shift
  case $flavour in
    none) enter_environment; options=(--preset cpu) ;;
    client | sanitize | tsan) enter_environment; options=(--preset "$flavour") ;;
    fuzz) enter_environment lint; options=(--preset fuzz) ;;
    *)
      [[ $flavour =~ ^(all|[0-9]+([,\;][0-9]+)*)$ ]] ||
        die "\"$flavour\" is no list of architectures; use all, none, or a list such as 80,90"
      enter_environment cuda
      options=(--preset cuda "-DQUANTD_CUDA_ARCHS=$flavour")
      # The two Blackwell files that include CUTLASS take 7 and 8 GiB.
      [[ ! $flavour =~ all|1[02][0-9] ]] || reserved=11
      ;;
  esac
  build_dir=$(build_dir_of "$flavour")
  if [[ ! -f $build_dir/CMakeCache.txt || ! -f $build_dir/build.ninja ]]; then
    cmake -S "$root" -B "$build_dir" "${options[@]}" --log-level=WARNING >&2
  fi
  cmake --build "$build_dir" --parallel "$(job_count $reserved)" --target "${@:-all}" >&2
  use_build "$flavour"
}

# run_ctest [OPTION...] runs the C++ tests of the last build.
run_ctest() {
  ctest --test-dir "$build_dir" --parallel "$(job_count)" --output-on-failure --no-tests=error "$@"
}

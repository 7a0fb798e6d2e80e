#!/usr/bin/env bash
# lint.sh BUILD_DIR JOBS runs every linter, the quick ones first, and fails if any did.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

build_dir=$1 jobs=$2
failed=()
check() {
  echo "== $1"
  "${@:2}" || failed+=("$1")
}

# sources PATTERN... lists the files that are, or are about to be, under version control.
sources() {
  git ls-files -z --cached --others --exclude-standard -- "$@" |
    while IFS= read -rd '' file; do [[ ! -f $file ]] || printf '%s\0' "$file"; done
}

# units lists what the compiler sees: the batches of a unity build, and the files that are in none.
units() {
  local batches
  mapfile -t batches < <(sed -n 's/^ *"file": "\(.*\.cxx\)",$/\1/p' "$build_dir/compile_commands.json")
  ((${#batches[@]} == 0)) || printf '%s\0' "${batches[@]}"
  sources '*.cc' |
    grep -zvxFf <(sed -n 's/^#include "\(.*\)"$/\1/p' "${batches[@]}" </dev/null | sed "s|^$PWD/||")
}

check clang-format xargs -0 clang-format --dry-run --Werror < <(sources '*.cc' '*.h' '*.cu' '*.cuh')
check layers xargs -0 python scripts/check_layers.py < <(sources '*.cc' '*.h' '*.cu' '*.cuh')
check "ruff check" ruff check --quiet
check "ruff format" ruff format --check --quiet
check mypy mypy
check "buf lint" buf lint proto
check "buf format" buf format --diff --exit-code proto
check "buf breaking" buf breaking proto --against proto/released.binpb
check shellcheck xargs -0 shellcheck --external-sources < <(sources dev .ci/run '*.sh')
check clang-tidy xargs -0 -n 1 -P "$jobs" clang-tidy -p "$build_dir" --quiet \
  --extra-arg=-Wno-unknown-warning-option < <(units)

if ((${#failed[@]})); then
  printf 'failed: %s\n' "${failed[@]}" >&2
  exit 1
fi

#!/usr/bin/env bash
# release.sh VERSION sets the version, and records the API as released. Run by ./dev release.
set -euo pipefail
cd "$(dirname "$0")/.."

# The form that CMake, Helm and pip all take as it is.
number='(0|[1-9][0-9]*)'
if [[ ! ${1-} =~ ^$number\.$number\.$number$ ]]; then
  echo "release: \"${1-}\" is no version; use three numbers, such as 1.2.0" >&2
  exit 2
fi
if ! buf breaking proto --against proto/released.binpb; then
  echo "release: these changes break the last release's callers; undo them, or add quantd.v2" >&2
  exit 1
fi

buf build proto --exclude-source-info --output proto/released.binpb
echo "$1" >VERSION
# Helm reads no version from another file.
sed -i -E "s/^(version|appVersion): .*/\1: $1/" deploy/helm/quantd/Chart.yaml

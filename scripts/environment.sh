# shellcheck shell=bash
# Installs and activates the conda environment of a checkout. Sourced by ./dev.
#
# The environment is made of layers: environment.yml, and scripts/environment-LAYER.yml for each
# addition. `layers/` holds a copy of each installed layer's package list, and exists only while the
# environment is whole, so a set-up that was interrupted starts afresh.

: "${root:?}"
env_home=$(realpath -m "$root/.env") # Checkouts may share it through a link.
# Compiler flags and the first lines of scripts cannot hold a path with spaces or the like.
plain_path='^[A-Za-z0-9_./+@-]+$'
if [[ ! $env_home =~ $plain_path ]]; then
  env_home=${XDG_CACHE_HOME:-$HOME/.cache}/quantd/env-$(cksum <<<"$root" | cut -d' ' -f1)
fi
prefix=$env_home/conda

packages_of() {
  local file=$root/scripts/environment-$1.yml
  [[ $1 != base ]] || file=$root/environment.yml
  sed -n '/^dependencies:/,$s/^ *- *//p' "$file"
}

# Runs `pip install ARGS` by whichever route this Python has: distributions ship it in pieces.
pip_install() {
  local wheels=(/usr/share/python-wheels/pip-*.whl)
  if python3 -m pip --version &>/dev/null; then
    python3 -m pip install "$@"
  elif python3 -m venv --clear "$env_home/venv" &>/dev/null; then
    "$env_home/venv/bin/python" -m pip install "$@"
  elif [[ -f ${wheels[0]} ]]; then
    python3 "${wheels[0]}/pip" install "$@"
  elif command -v uv >/dev/null; then
    uv pip install --python python3 "$@"
  else
    die "found no micromamba, mamba or conda, and no python3 with pip, venv or uv to fetch an" \
      "installer with. Install any one of them and run this again."
  fi
}

# install_packages create|install PACKAGE...
install_packages() {
  local tool
  for tool in micromamba "${MAMBA_EXE-}" mamba conda "${CONDA_EXE-}"; do
    if command -v "$tool" >/dev/null; then
      "$tool" "$1" --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "${@:2}"
      return
    fi
  done
  say "found no micromamba, mamba or conda; using py-rattler"
  pip_install --quiet --upgrade --only-binary :all: --target "$env_home/rattler" py-rattler
  PYTHONPATH=$env_home/rattler python3 "$root/scripts/install_packages.py" "$prefix" "${@:2}"
}

is_installed() { [[ $(cat "$env_home/layers/$1" 2>/dev/null) == "$(packages_of "$1")" ]]; }

install_layers() {
  local layer layers=() packages=() action=install missing=
  [[ -x $prefix/bin/python && $(cat "$env_home/layers/.prefix" 2>/dev/null) == "$prefix" ]] ||
    action=create
  for layer in base cuda lint; do
    if [[ -f $env_home/layers/$layer ]]; then
      is_installed $layer || action=create
    elif [[ " base $* " == *" $layer "* ]]; then
      missing=yes
    else
      continue
    fi
    layers+=("$layer")
    mapfile -t -O ${#packages[@]} packages < <(packages_of $layer)
  done
  [[ $missing || $action == create ]] || return 0

  say "installing the environment (${layers[*]}) in $env_home"
  rm -rf "$env_home"/layers*
  if [[ $action == create ]]; then
    # Packages keep their files' old dates, so a build would not notice that they changed.
    rm -rf "$prefix" "$root"/build/{cpu,client,sanitize,tsan,fuzz,cuda-*}/{CMakeCache.txt,.ninja_log}
  fi
  install_packages $action "${packages[@]}"
  mkdir "$env_home/layers.new"
  for layer in "${layers[@]}"; do packages_of "$layer" >"$env_home/layers.new/$layer"; done
  echo "$prefix" >"$env_home/layers.new/.prefix"
  mv "$env_home/layers.new" "$env_home/layers"
}

# enter_environment [LAYER...] installs what is missing or has changed, and activates it.
enter_environment() {
  [[ $(uname -sm) == "Linux x86_64" ]] || die "quantd builds on Linux for x86-64, not $(uname -sm)"
  [[ $env_home =~ $plain_path ]] || die "compilers cannot be installed in \"$env_home\";" \
    "set XDG_CACHE_HOME to a folder whose path has no spaces or special characters"
  mkdir -p "$env_home"
  (
    if command -v flock >/dev/null; then flock 9; fi
    install_layers "$@"
  ) 9>"$env_home/lock" >&2

  # Activation appends to these, and would do so again at each entry.
  unset CFLAGS CXXFLAGS CPPFLAGS LDFLAGS NVCC_PREPEND_FLAGS CMAKE_PREFIX_PATH PYTHONHOME
  export CONDA_PREFIX=$prefix PATH=$prefix/bin:$PATH
  local script
  set +euo pipefail
  for script in "$prefix"/etc/conda/activate.d/*.sh; do
    # shellcheck source=/dev/null
    source "$script" >/dev/null
  done
  set -euo pipefail
  export PYTHONPATH=$root/client/python${PYTHONPATH:+:$PYTHONPATH} PYTHONNOUSERSITE=1
  # With paths made relative, every build directory of every checkout shares one compiler cache.
  export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
}

# add_prefix NAME [FINISH [FILE...]] installs scripts/environment-NAME.yml in a prefix of its own, and
# runs FINISH PREFIX. It does so again only when that list or one of the FILEs has changed.
add_prefix() {
  local prefix=$env_home/$1 packages wanted
  mapfile -t packages < <(packages_of "$1")
  wanted="$prefix ${packages[*]}${3:+ $(cat "${@:3}")}"
  [[ $(cat "$prefix/.installed" 2>/dev/null) != "$wanted" ]] || return 0
  say "installing the environment ($1) in $prefix"
  rm -rf "$prefix"
  install_packages create "${packages[@]}" >&2
  "${2:-true}" "$prefix" >&2
  echo "$wanted" >"$prefix/.installed"
}

# Puts the programs of the deployment tests on PATH.
add_tools() {
  add_prefix tools
  PATH=$CONDA_PREFIX/bin:$env_home/tools/bin:$PATH
  command -v promtool >/dev/null || unpack_promtool "$env_home/tools" ||
    say "found no promtool; put it on PATH to test the alert rules"
}

# Sets wheels_python to a Python that can build wheels.
add_wheels() {
  add_prefix wheels
  export wheels_python=$env_home/wheels/bin/python
}

# Sets loaders_python to a Python that has PyTorch and other tools' loaders.
add_loaders() {
  add_prefix loaders install_loaders "$root"/tests/loaders/requirements*.txt
  export loaders_python=$env_home/loaders/bin/python
}

install_loaders() {
  local pip=("$1/bin/python" -m pip install --quiet --no-compile --root-user-action=ignore)
  "${pip[@]}" --requirement "$root/tests/loaders/requirements.txt"
  "${pip[@]}" --no-deps --requirement "$root/tests/loaders/requirements-bare.txt"
}

# Sets jobs_python to a Python that has PyTorch with CUDA, and transformers.
add_jobs() {
  add_prefix jobs install_jobs "$root/bench/jobs/requirements.txt"
  export jobs_python=$env_home/jobs/bin/python
}

install_jobs() {
  "$1/bin/python" -m pip install --quiet --root-user-action=ignore \
    --requirement "$root/bench/jobs/requirements.txt"
}

# Puts Go and protoc's plugins for it on PATH, and sets QUANTD_GO_SOURCES to a GOPATH with gRPC.
add_go() {
  local prefix=$env_home/go
  add_prefix go
  [[ -d $prefix/grpc ]] || unpack_go_grpc "$prefix" ||
    say "found no Debian packages of gRPC for Go; put protoc-gen-go and protoc-gen-go-grpc on PATH"
  PATH=$CONDA_PREFIX/bin:$prefix/bin:$prefix/grpc/bin:$PATH
  export GOCACHE=$prefix/cache
  [[ ! -d $prefix/grpc ]] || export QUANTD_GO_SOURCES=$prefix/grpc/share/gocode
}

# conda-forge has no Go libraries. Debian 13 has the versions in the example's go.mod, and they unpack
# without root from the mirror of any Debian host.
unpack_go_grpc() (
  local mirror package apt=(apt-get -qq -o Dir::Etc::SourceParts=- -o Acquire::Languages=none)
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --format '$(REPO_URI)' "Label: Debian" 2>/dev/null | sed -n 1p)
  [[ $mirror ]] && rm -rf "$1/apt" && mkdir -p "$1/apt/lists/partial" && cd "$1/apt" || return
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >list
  apt+=(-o "Dir::Etc::SourceList=$PWD/list" -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD")
  "${apt[@]}" update && "${apt[@]}" download protoc-gen-go{,-grpc} \
    golang-google-{grpc,protobuf,genproto}-dev golang-github-golang-protobuf-1-5-dev \
    golang-golang-x-{net,sys,text}-dev || return
  for package in *.deb; do dpkg --extract "$package" . || return; done
  mv usr "$1/grpc" && rm -rf "$1/apt"
)

# conda-forge's Prometheus lacks promtool. Debian's and Ubuntu's has it, and unpacks without root.
unpack_promtool() (
  command -v apt-get >/dev/null && mkdir -p "$1/debian" && cd "$1/debian" &&
    { apt-get download promtool || apt-get download prometheus; } &>/dev/null &&
    dpkg --extract prom*.deb . && cp usr/bin/promtool "$1/bin"
)

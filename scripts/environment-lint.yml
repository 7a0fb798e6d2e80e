# Added to environment.yml by ./dev lint, and for the fuzzers, which need Clang. Versions are held,
# since new ones bring new findings.
dependencies:
  - clang-tools=22
  - clangxx=22
  - compiler-rt=22
  - buf=1.66
  - ruff=0.16
  - mypy=2.3
  - types-protobuf
  - shellcheck=0.11

# What ./dev test --full go builds the Go example with, in a prefix of its own.
dependencies:
  - go-nocgo>=1.23

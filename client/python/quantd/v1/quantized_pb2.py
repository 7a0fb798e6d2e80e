"""The messages of quantd/v1/quantized.proto."""

from quantd.v1._descriptors import symbols_of

globals().update(symbols_of("quantd/v1/quantized.proto"))

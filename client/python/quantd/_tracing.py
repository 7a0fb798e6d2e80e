"""Passes the program's current OpenTelemetry span on to the daemon. It records no span itself."""

import functools
import sys
from typing import Any

from quantd._connection import Metadata


def trace_context() -> Metadata:
    """Returns `traceparent`, and any `tracestate`; or nothing if there is no current span."""
    if "opentelemetry.trace" not in sys.modules:  # Then no span can have been started.
        return ()
    entries: dict[str, str] = {}
    _propagator().inject(entries)
    return tuple(entries.items())


@functools.cache
def _propagator() -> Any:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()

"""What all the RPCs behind one of the client's calls have in common."""

import re
import time
from dataclasses import dataclass

from quantd._connection import Metadata, check_seconds
from quantd._errors import bad_value
from quantd._tracing import trace_context

# The daemon's rule, less the spaces at either end that HTTP/2 forbids.
_REQUEST_ID = re.compile(r"(?! )[ -~]{1,128}(?<! )")


@dataclass(slots=True)
class Scope:
    """One call of the client, with its look-ups, transfers and retries.

    Attributes:
        deadline: By `time.monotonic`.
        request_id: What the daemon's log is to call each of its RPCs.
        trace: The W3C trace context of the span in which it was made.
    """

    deadline: float | None = None
    request_id: str | None = None
    trace: Metadata = ()

    @classmethod
    def of(cls, timeout: float | None, request_id: str | None) -> "Scope":
        """From a caller's keywords."""
        scope = cls(None, request_id, trace_context())
        if request_id is not None and not (
            isinstance(request_id, str) and _REQUEST_ID.fullmatch(request_id)
        ):
            wanted = "1 to 128 printable ASCII characters, with no space at either end"
            raise bad_value("request_id", request_id, wanted)
        if timeout is not None:
            check_seconds("timeout", timeout)
            scope.deadline = time.monotonic() + timeout
        return scope

    def seconds_left(self) -> float | None:
        """It is negative once the deadline has passed."""
        return None if self.deadline is None else self.deadline - time.monotonic()

    def bound(self, seconds: float) -> float:
        """Shortens a wait to the deadline, but not to 0, which means something else to sockets."""
        left = self.seconds_left()
        return seconds if left is None else min(seconds, max(left, 1e-3))

    def is_over(self, after: float = 0) -> bool:
        return self.deadline is not None and time.monotonic() + after >= self.deadline

    def metadata(self) -> Metadata:
        return (("x-request-id", self.request_id), *self.trace) if self.request_id else self.trace

"""Turns a failed RPC into an `Error` that names the cause, and the keyword that mends it."""

import re

import grpc

from quantd._connection import Connection
from quantd._errors import Error

_HUNG_UP = "failed to connect.*(socket closed|reset|broken pipe|end of tcp|http1.x|settings frame)"
# gRPC tells the causes apart only in words.
_WITHOUT_TLS = {_HUNG_UP: "it hung up, as one that wants TLS does; set tls=True, or give tls_ca"}
_WITH_TLS = {
    "hostname verification|peer name": (
        "its certificate is for another name; give that as tls_server_name"
    ),
    "certificate has expired": "its certificate has expired; renew it",
    "certificate.verify.failed": (
        "its certificate is from no trusted authority; give that authority as tls_ca"
    ),
    "wrong.version.number": "it does not speak TLS; leave out tls and its other keywords",
    f"{_HUNG_UP}|alert|status: 400": (
        "it refused this client, as one that wants a client's certificate does; give one that it "
        "trusts as tls_cert and tls_key"
    ),
}


def from_rpc(failure: grpc.RpcError, connection: Connection) -> Error:
    """A failure of the network or of a proxy is UNAVAILABLE, whatever gRPC calls it."""
    code, details = failure.code(), failure.details() or "no details"
    if code == grpc.StatusCode.UNAUTHENTICATED and "Bearer" in details:
        return Error(code, "the daemon wants a token; give token or token_file")
    from_daemon = any(key == "quantd-request-id" for key, _ in failure.trailing_metadata() or ())
    if code.name in ("INTERNAL", "UNKNOWN", "CANCELLED") and not from_daemon:
        code = grpc.StatusCode.UNAVAILABLE
    if code == grpc.StatusCode.UNAVAILABLE:
        if not from_daemon and (cause := cause_of(details, connection)):
            details = f"{cause} ({details})"
        details = f"the daemon at {connection.address} is not available: {details}"
    return Error(code, details)


def cause_of(details: str, connection: Connection) -> str | None:
    """Says why the daemon could not be reached and what to do, if gRPC's `details` show that."""
    options = connection.options
    if options.describe_end:
        return options.describe_end()
    causes = _WITH_TLS if options.uses_tls else _WITHOUT_TLS
    return next((causes[words] for words in causes if re.search(words, details, re.I | re.S)), None)

"""A proxy that fails calls on request."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

from checks import eventually


class Proxy(grpc.GenericRpcHandler):
    """Stands between a client and the daemon. Records routes, fails the RPCs in `faults` before
    they reach the daemon, and those in `lost_replies` once, afterwards. Holds back the replies of
    those in `held` until they are taken out.
    """

    def __init__(self, channel):
        self.channel, self.routes, self.faults, self.lost_replies = channel, [], {}, set()
        self.held = set()

    def service(self, details):
        def forward(requests, context):
            rpc = details.method.rsplit("/", 1)[1]
            self.routes.append((rpc, dict(details.invocation_metadata).get("quantd-route")))
            if self.faults.get(rpc) == "stall":
                eventually(lambda: not context.is_active())
                return
            if self.faults.get(rpc):
                context.abort(grpc.StatusCode[self.faults[rpc].pop()], "injected")
            try:
                for reply in self.channel.stream_stream(details.method)(requests):
                    if rpc in self.lost_replies:
                        self.lost_replies.remove(rpc)
                        context.abort(grpc.StatusCode.UNAVAILABLE, "injected")
                    eventually(lambda: rpc not in self.held)
                    yield reply
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(forward)


@contextlib.contextmanager
def proxy_of(daemon):
    """Yields a Proxy with an `address`. Its clients may leave no buffer behind."""
    proxy, buffers = Proxy(daemon.channel), daemon.metric("quantd_buffers")
    with ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool, [proxy])
        proxy.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield proxy
        finally:
            proxy.held.clear()
            server.stop(None)
    assert daemon.metric("quantd_buffers") == buffers

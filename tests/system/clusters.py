"""Three daemons with the chart's flags share a store, behind nginx with the chart's configuration.

Only values differ from a cluster: addresses, ports, and a DNS server that is the test's own.
"""

import contextlib
import secrets
import socket
import socketserver
import struct
import threading

import quantd
from daemons import Daemon
from tools import container, free_port, kill, objects, server


def dns_name(text):
    return b"".join(bytes([len(label)]) + label.encode() for label in text.split(".")) + b"\0"


class HeadlessService(socketserver.BaseRequestHandler):
    """Answers DNS queries as CoreDNS does for a headless Service with the pods `server.ready`."""

    NAME = "quantd-replicas.test.svc.cluster.local"
    A, SRV = 1, 33

    def handle(self):
        query, sender = self.request
        pods = {
            dns_name(f"{ip.replace('.', '-')}.{self.NAME}"): ip for ip in set(self.server.ready)
        }
        name, kind, answers = query[12:-4], query[-3], []
        if kind == self.A and name in pods:
            answers = [socket.inet_aton(pods[name])]
        elif kind == self.SRV and name == dns_name(f"_grpc._tcp.{self.NAME}"):
            answers = [struct.pack(">3H", 0, 100 // len(pods), self.server.port) + p for p in pods]
        reply = query[:2] + struct.pack(">5H", 0x8180, 1, len(answers), 0, 0) + query[12:]
        for answer in answers:
            reply += struct.pack(">HHHIH", 0xC00C, kind, 1, 1, len(answer)) + answer
        sender.sendto(reply, self.client_address)


class Cluster(contextlib.ExitStack):
    """`folder` stands for the volumes of all pods."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.replicas, self.token = folder, {}, secrets.token_hex(16)
        self.port, self.proxy_port = free_port(), free_port()

    def start(self, **values):
        dns = self.enter_context(socketserver.UDPServer(("127.0.0.1", 0), HeadlessService))
        dns.ready = self.ready = set()
        dns.port = self.port
        threading.Thread(target=dns.serve_forever).start()
        self.callback(dns.shutdown)
        values |= {
            "tokenSecret": "tokens",
            "gpu": {"count": 0},
            "drain": {"delaySeconds": 3},
            "listen": {"address": "127.0.0.1", "grpcPort": self.port, "proxyPort": self.proxy_port},
            "proxy": {"resolver": f"127.0.0.1:{dns.server_address[1]}"},
        }
        release = objects(values)

        (self.folder / "tokens").write_text(f"read-write {self.token}\n")
        self.flags = [
            self._relocated(flag)
            for flag in container(release, "quantd")["args"]
            if "listen=" not in flag
        ]
        self.callback(lambda: [kill(daemon) for daemon in self.replicas.values()])
        for host in ("127.0.0.2", "127.0.0.3", "127.0.0.4"):
            self.add(host)

        configuration = release["ConfigMap", "quantd-proxy"]["data"]["nginx.conf"]
        (self.folder / "nginx.conf").write_text(configuration)
        command = list(map(self._relocated, container(release, "quantd-proxy")["command"]))
        # As root, nginx would run its workers as nobody, who cannot read the key.
        command += ["-g", "user root;"] if self.folder.stat().st_uid == 0 else []
        self.enter_context(server(self.folder / "nginx.log", *command))

    def _relocated(self, argument):
        volumes = ("/etc/quantd/tokens", "/etc/quantd/tls", "/etc/quantd", "/var/lib", "/tmp")
        volume = next((volume for volume in volumes if volume in argument), None)
        return argument.replace(volume, str(self.folder), 1) if volume else argument

    def add(self, host):
        self.replicas[host] = Daemon(*self.flags, listen=f"{host}:{self.port}")
        self.ready.add(host)

    def connect(self, **options):
        options = {"token": self.token, "timeout": 120, "connect_timeout": 60} | options
        return quantd.connect(f"127.0.0.1:{self.proxy_port}", **options)

    def counts(self, metric, **labels):
        return {host: daemon.metric(metric, **labels) for host, daemon in self.replicas.items()}

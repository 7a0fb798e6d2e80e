"""The Helm chart, against a real API server, and the Compose files."""

import json
import secrets
import subprocess
import time
from pathlib import Path

import pytest

from checks import eventually
from samples import ROOT
from tools import CHART, certificate, container, free_port, needs, objects, render, run, server

pytestmark = needs("helm")

LEAST = {"tokenSecret": "tokens"}
ON_THE_CPU = {
    "allowUnauthenticated": True,
    "gpu": {"count": 0},
    "replicas": 1,
    "store": {"existingClaim": "weights"},
    "disruptionBudget": {"enabled": False},
}
EVERYTHING = LEAST | {
    "image": {"repository": "example.com/quantd", "tag": "1"},
    "imagePullSecrets": [{"name": "pull"}],
    "gpu": {"count": 2, "resource": "nvidia.com/mig-1g.10gb", "runtimeClassName": "nvidia"},
    "flags": {"device-budget": "8GiB", "max-buffer-bytes": 10**10, "log-format": "text"},
    "env": {"LD_LIBRARY_PATH": "/opt/driver: $(HOME)"},
    "preload": ['a "b": $(HOME)', "c"],
    "store": {"storageClassName": "nfs"},
    "tls": {"secret": "tls", "requireClientCertificate": True},
    "service": {"type": "LoadBalancer", "annotations": {"a": "b"}},
    "autoscaling": {"enabled": True},
    "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"a": "b"}},
    "podAnnotations": {"a": "b"},
    "priorityClassName": "high",
    "nodeSelector": {"nvidia.com/gpu.compute.major": "9"},
}


def custom_resource(kind):
    """A stand-in for the Prometheus operator's definition, which checks the metadata alone."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    """Applies manifests in a namespace that demands the "restricted" Pod Security Standard."""
    folder = tmp_path_factory.mktemp("kubernetes")
    certificate(folder, "localhost")
    ca, cert, key = (folder / name for name in ("ca.crt", "tls.crt", "tls.key"))
    (folder / "users.csv").write_text(f"{(token := secrets.token_hex(16))},test,1\n")
    (folder / "config").touch()
    store, peers, port = (*(f"http://127.0.0.1:{free_port()}" for _ in range(2)), free_port())
    etcd = [
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peers}",
    ]
    api = [
        "kube-apiserver",
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={cert}",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={folder}/users.csv",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    kubectl = [
        "kubectl",
        f"--kubeconfig={folder}/config",
        f"--cache-dir={folder}/cache",
        f"--server=https://localhost:{port}",
        f"--certificate-authority={ca}",
        f"--token={token}",
        "--namespace=test",
    ]
    with server(folder / "etcd.log", *etcd), server(folder / "api.log", *api):
        ready = [*kubectl, "get", "--raw=/readyz"]
        eventually(
            lambda: time.sleep(0.5) or not subprocess.run(ready, capture_output=True).returncode
        )
        run(*kubectl, "create", "namespace", "test")
        run(*kubectl, "label", "namespace", "test", "pod-security.kubernetes.io/warn=restricted")
        for kind in ("ServiceMonitor", "PrometheusRule"):
            run(*kubectl, "create", "-f", "-", input=json.dumps(custom_resource(kind)))
        run(*kubectl, "wait", "--for=condition=Established", "crd", "--all")
        apply = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f-"]
        yield lambda manifests: run(*kubectl, *apply, input=manifests)


kubernetes = needs("etcd", "kube-apiserver", "kubectl", "openssl")


@kubernetes
@pytest.mark.parametrize("values", [LEAST, ON_THE_CPU, EVERYTHING], ids=["least", "cpu", "all"])
def test_the_api_server_accepts_the_chart(dry_run, values):
    assert dry_run(render(values)).count("created (server dry run)") == len(objects(values))


@kubernetes
@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("livenessProbe:", "livelinessProbe:", "unknown field"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
    ],
)
def test_the_api_server_would_refuse_a_faulty_chart(dry_run, right, wrong, complaint):
    with pytest.raises(AssertionError, match=complaint):
        dry_run(render(LEAST).replace(right, wrong))


def test_the_chart_is_clean():
    run("helm", "lint", "--strict", CHART, "--set", "tokenSecret=tokens")


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({}, "who may call"),
        ({"tls": {"requireClientCertificate": True}}, "without tls.secret"),
        (LEAST | {"replica": 3}, "replica"),
    ],
)
def test_unsafe_or_mistyped_values_are_refused(values, complaint):
    with pytest.raises(AssertionError, match=complaint):
        render(values)


def test_a_replica_demands_its_gpu_and_an_upgrade_needs_no_spare_one():
    release = objects(LEAST)
    daemon = container(release, "quantd")
    assert daemon["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert "--require-gpu" in daemon["args"]
    assert release["Deployment", "quantd"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0


def test_the_users_flags_win_and_their_text_stays_text():
    flags = container(objects(EVERYTHING), "quantd")["args"]
    assert {"--max-buffer-bytes=10000000000", '--preload=a "b": $$(HOME),c'} <= set(flags)
    assert [flag for flag in flags if "log-format" in flag] == ["--log-format=text"]
    known = run("quantd", "--help").replace(",", " ").split()
    assert {flag.partition("=")[0] for flag in flags} <= set(known)


def test_the_images_library_path_stands_unless_the_user_gives_one():
    assert "env" not in container(objects(LEAST), "quantd")
    variables = container(objects(EVERYTHING), "quantd")["env"]
    assert variables == [{"name": "LD_LIBRARY_PATH", "value": "/opt/driver: $$(HOME)"}]


@needs("docker-compose")
def test_compose_mounts_files_that_exist_and_publishes_on_loopback_alone():
    files = ["-f", "compose.yaml", "-f", "compose.gpu.yaml"]
    text = run("docker-compose", *files, "config", "--format=json", cwd=ROOT / "deploy/compose")
    services = json.loads(text)["services"].values()
    assert {port["host_ip"] for service in services for port in service["ports"]} == {"127.0.0.1"}
    mounts = [v for service in services for v in service["volumes"] if v["type"] == "bind"]
    assert {Path(mount["source"]).is_file() for mount in mounts} == {True}

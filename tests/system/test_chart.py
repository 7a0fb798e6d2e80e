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
OURS, THEIRS = {"namespaceSelector": {"matchLabels": {"team": "a"}}}, {"podSelector": {}}
AWKWARD = 'a: "b" {{ .c }} $(D)\n- e'
CUSTOMIZED = EVERYTHING | {
    "commonLabels": {"team": "1", "tier": "common", "app.kubernetes.io/component": "other"},
    "commonAnnotations": {"note": AWKWARD, "a": "common"},
    "podLabels": {"tier": "gpu", "app.kubernetes.io/name": "other"},
    "proxy": {"podLabels": {"tier": "edge"}, "podAnnotations": {"mesh": "false"}},
    "serviceAccount": {"create": True, "annotations": {"role": "reader"}, "automount": True},
    "extraEnv": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
    "extraEnvFrom": [{"secretRef": {"name": "collector"}}],
    "extraVolumes": [{"name": "authorities", "configMap": {"name": "authorities"}}],
    "extraVolumeMounts": [{"name": "authorities", "mountPath": "/etc/a b"}],
    "podSecurityContext": {"runAsUser": None, "runAsGroup": None, "fsGroup": 1000},
    "securityContext": {"readOnlyRootFilesystem": False},
    "networkPolicy": {
        "enabled": True,
        "from": [OURS],
        "metricsFrom": [THEIRS],
        "extraIngress": [{"ports": [{"port": 8080}], "from": [OURS]}],
    },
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
@pytest.mark.parametrize(
    "values",
    [LEAST, ON_THE_CPU, EVERYTHING, CUSTOMIZED, LEAST | {"networkPolicy": {"enabled": True}}],
    ids=["least", "cpu", "all", "customized", "policy"],
)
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
        (LEAST | {"commonLabels": {"team": 1}}, "commonLabels"),
        (LEAST | {"extraEnv": {"A": "b"}}, "extraEnv"),
        (LEAST | {"networkPolicy": {"enable": True}}, "enable"),
        (LEAST | {"fullnameOverride": "a: b"}, "fullnameOverride"),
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


def pods_of(release):
    return [release["Deployment", name]["spec"]["template"] for name in ("quantd", "quantd-proxy")]


def test_common_labels_and_annotations_reach_everything_but_change_no_selector():
    release, plain = objects(CUSTOMIZED), objects(EVERYTHING)
    daemon, proxy = pods_of(release)
    for each in [*release.values(), daemon, proxy]:
        assert each["metadata"]["labels"]["team"] == "1"
        assert each["metadata"]["annotations"]["note"] == AWKWARD
        assert "other" not in each["metadata"]["labels"].values()
    for key, each in plain.items():
        assert release[key].get("spec", {}).get("selector") == each.get("spec", {}).get("selector")
    assert [pod["metadata"]["labels"]["tier"] for pod in (daemon, proxy)] == ["gpu", "edge"]
    assert [pod["metadata"]["annotations"]["a"] for pod in (daemon, proxy)] == ["b", "common"]
    assert {"mesh", "checksum/configuration"} <= proxy["metadata"]["annotations"].keys()
    store = release["PersistentVolumeClaim", "quantd-store"]["metadata"]
    assert store["annotations"]["helm.sh/resource-policy"] == "keep"
    assert store["labels"]["tier"] == "common"


def test_the_pods_use_the_account_that_is_made_or_named_and_else_the_default():
    def accounts(release):
        keys = ("serviceAccountName", "automountServiceAccountToken")
        return [tuple(map(pod["spec"].get, keys)) for pod in pods_of(release)]

    made = objects(CUSTOMIZED)
    assert accounts(made) == [("quantd", True), ("quantd", False)]
    assert made["ServiceAccount", "quantd"]["metadata"]["annotations"]["role"] == "reader"
    for name in ("theirs", ""):
        release = objects(LEAST | {"serviceAccount": {"name": name}})
        assert accounts(release) == [(name or None, False)] * 2
        assert not {"ServiceAccount", "NetworkPolicy"} & {kind for kind, _ in release}


def test_extra_variables_and_volumes_come_after_the_charts_own():
    release, plain = objects(CUSTOMIZED), objects(EVERYTHING)
    daemon, usual = container(release, "quantd"), container(plain, "quantd")
    assert daemon["env"] == usual["env"] + CUSTOMIZED["extraEnv"]
    assert daemon["envFrom"] == CUSTOMIZED["extraEnvFrom"]
    assert daemon["volumeMounts"] == usual["volumeMounts"] + CUSTOMIZED["extraVolumeMounts"]
    volumes, usual_volumes = (pods_of(each)[0]["spec"]["volumes"] for each in (release, plain))
    assert volumes == usual_volumes + CUSTOMIZED["extraVolumes"]


def test_a_security_context_keeps_the_defaults_that_it_neither_changes_nor_removes():
    for pod in pods_of(objects(CUSTOMIZED)):
        context = pod["spec"]["securityContext"]
        assert (context["fsGroup"], context["runAsNonRoot"]) == (1000, True)
        assert not {"runAsUser", "runAsGroup"} & context.keys()
        assert pod["spec"]["containers"][0]["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": False,
            "capabilities": {"drop": ["ALL"]},
        }


def test_the_network_policies_lead_clients_to_the_proxy_and_only_that_to_the_daemons():
    release = objects(CUSTOMIZED | {"listen": {"grpcPort": 7001, "proxyPort": 7002}})
    selectors, admitted = [], {}
    for name in ("quantd", "quantd-proxy"):
        policy = release["NetworkPolicy", name]["spec"]
        selectors.append({"podSelector": release["Deployment", name]["spec"]["selector"]})
        assert policy["podSelector"] == selectors[-1]["podSelector"]
        admitted[name] = {rule["ports"][0]["port"]: rule["from"] for rule in policy["ingress"]}
    assert admitted == {
        "quantd": {7001: [selectors[1]], 9464: [THEIRS], 8080: [OURS]},
        "quantd-proxy": {7002: [OURS]},
    }


def test_another_name_reaches_every_object_and_the_proxys_configuration():
    release = objects(CUSTOMIZED | {"fullnameOverride": "weights"})
    assert all(name.startswith("weights") for _, name in release)
    assert (
        "weights-replicas.test.svc" in release["ConfigMap", "weights-proxy"]["data"]["nginx.conf"]
    )


@needs("docker-compose")
def test_compose_mounts_files_that_exist_and_publishes_on_loopback_alone():
    files = ["-f", "compose.yaml", "-f", "compose.gpu.yaml"]
    text = run("docker-compose", *files, "config", "--format=json", cwd=ROOT / "deploy/compose")
    services = json.loads(text)["services"].values()
    assert {port["host_ip"] for service in services for port in service["ports"]} == {"127.0.0.1"}
    mounts = [v for service in services for v in service["volumes"] if v["type"] == "bind"]
    assert {Path(mount["source"]).is_file() for mount in mounts} == {True}

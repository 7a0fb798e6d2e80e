"""The dashboard, the alerts and the autoscaler's metric, on a Prometheus that scrapes a daemon."""

import json
import math
import re
import shutil
import urllib.parse

import pytest
import yaml

import quantd
from checks import eventually, fails
from collectors import Collector
from daemons import Puppet
from samples import ROOT
from tools import CHART, certificate, free_port, get, needs, run, server
from workload import Load, Workload

TOKEN = "0123456789abcdef"
ALERTS = CHART / "files/alerts.yaml"
ALERT_TESTS = ROOT / "deploy/prometheus/alerts_test.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
PANELS = json.loads((CHART / "files/dashboard.json").read_text())["panels"]


@needs("promtool")
def test_each_alert_fires_when_it_should_and_only_then():
    run("promtool", "test", "rules", ALERT_TESTS)
    assert {rule["alert"] for rule in RULES} == set(
        re.findall(r"Quantd\w+", ALERT_TESTS.read_text())
    )


@pytest.fixture(scope="module")
def query(tmp_path_factory):
    """Asks Prometheus, configured as for Compose, while its daemon is under a mixed load.

    The daemon has a named caller, a collector, and a stand-in for a GPU's sensors.
    """
    folder = tmp_path_factory.mktemp("prometheus")
    certificate(folder, "localhost")
    flags = ["--tls-cert", folder / "tls.crt", "--tls-key", folder / "tls.key"]
    flags += ["--store", folder / "store", "--slow-call", "0.001", "--log-level", "error"]
    (folder / "tokens").write_text(f"read-write {TOKEN} name=a max-buffer-bytes=1GiB")
    flags += ["--token-file", folder / "tokens"]
    url = f"127.0.0.1:{free_port()}"

    def ask(expression):
        page = get(f"http://{url}/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        results = json.loads(page)["data"]["result"] if page else []
        return [float(result["value"][1]) for result in results]

    with (
        Collector() as collector,
        Puppet.with_sensors(folder, *flags, FAKE_NVML_LIMIT="1", **collector.variables) as daemon,
    ):
        configuration = yaml.safe_load((ROOT / "deploy/compose/prometheus.yaml").read_text())
        configuration["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        configuration["scrape_configs"][0]["static_configs"] = [
            {"targets": [daemon.metrics_address], "labels": {"namespace": "test", "pod": "a"}}
        ]
        (folder / "prometheus.yaml").write_text(yaml.dump(configuration))
        shutil.copy(ALERTS, folder)
        command = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"]

        def connect():
            trust = {"tls_ca": folder / "ca.crt", "tls_server_name": "localhost"}
            return quantd.connect(daemon.address, **trust, token=TOKEN, connect_timeout=60)

        with (
            connect() as client,
            server(folder / "log", "prometheus", *command, f"--web.listen-address={url}"),
        ):
            with Load(Workload(client), connect, seeds=range(4)):
                with fails("RESOURCE_EXHAUSTED"):
                    client.put(client.quantize([[1]], "w16a16"), name="a" * 1000)
                eventually(lambda: ask('rate(quantd_calls_total{status!="OK"}[1m]) > 0'))
                eventually(lambda: ask("count_over_time(up[1m]) > 4"))
            yield ask


prometheus = needs("prometheus", "openssl")


@prometheus
def test_every_query_of_the_dashboard_gives_numbers(query):
    targets = [target["expr"] for panel in PANELS for target in panel.get("targets", [])]
    for expression in targets:
        values = query(expression.replace("$instance", ".*").replace("$__rate_interval", "5m"))
        assert any(map(math.isfinite, values)), expression
    assert query('quantd_build_info{job="quantd"}') == [1], "the list of replicas is empty"
    print(f"{len(targets)} queries")


@prometheus
def test_every_series_that_an_alert_reads_exists(query):
    for rule in RULES:
        selectors = re.findall(r"\w+\{.*?\}", rule["expr"])
        assert selectors
        for selector in selectors:
            # A healthy daemon has no failed calls to count and no disabled kernel.
            selector = re.sub(r', status=~".*?"', "", selector)
            assert query(selector) or "quantd_kernel_disabled" in selector, selector


@prometheus
def test_no_alert_fires_for_a_healthy_daemon(query):
    assert query('up{job="quantd"}') == [1]
    assert not query('ALERTS{alertstate="firing"}')


@prometheus
def test_the_autoscalers_metric_is_a_short_time(query):
    (rule,) = yaml.safe_load((ROOT / "deploy/prometheus/adapter.yaml").read_text())["rules"][
        "custom"
    ]
    assert query(rule["seriesQuery"])
    expression = rule["metricsQuery"].replace("<<.GroupBy>>", "pod")
    (seconds,) = query(expression.replace("<<.LabelMatchers>>", 'namespace="test",pod=~"a"'))
    assert 0 < seconds < 10

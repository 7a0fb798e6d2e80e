"""Running other people's programs: servers on the loopback interface, and Helm."""

import contextlib
import json
import shutil
import socket
import subprocess
import urllib.request

import pytest
import yaml

from samples import ROOT

CHART = ROOT / "deploy/helm/quantd"


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def run(*command, **options):
    """Returns what a command printed, which is also the message if it fails."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def get(url):
    """Returns the page, or None if it cannot be had yet."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), direct.open(url, timeout=30) as page:
        return page.read().decode()


@contextlib.contextmanager
def server(log, *command):
    """Runs a command in the background. A failing test shows the end of its log."""
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
    try:
        yield process
    except BaseException:
        print(f"The end of {log.name}:\n{log.read_text()[-4000:]}")
        raise
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=5)
        process.kill()
        process.wait()


def kill(daemon):
    daemon.process.kill()
    daemon.process.communicate()
    daemon.channel.close()


def certificate(folder, name):
    """Writes what a TLS Secret holds: a certificate for `name` from an authority of its own."""
    request = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-days", "30"]
    if not (folder / "ca.crt").exists():
        run(*request, "-subj", "/CN=authority", "-keyout", "ca.key", "-out", "ca.crt", cwd=folder)
    extensions = ["-addext", f"subjectAltName=DNS:{name}", "-addext", "basicConstraints=CA:FALSE"]
    files = ["-CA", "ca.crt", "-CAkey", "ca.key", "-keyout", "tls.key", "-out", "tls.crt"]
    run(*request, "-subj", "/CN=quantd", *extensions, *files, cwd=folder)


def render(values):
    """Returns the manifests of the release `quantd` in the namespace `test`."""
    command = ["helm", "template", "quantd", CHART, "--namespace", "test", "--values", "-"]
    return run(*command, input=json.dumps(values))


def objects(values):
    """The same, parsed, by kind and name."""
    documents = filter(None, yaml.safe_load_all(render(values)))
    return {(document["kind"], document["metadata"]["name"]): document for document in documents}


def container(release, deployment):
    return release["Deployment", deployment]["spec"]["template"]["spec"]["containers"][0]

"""The weights that quantd.torch makes in a shared daemon, after their process was killed."""

import os
import signal
import subprocess
import sys

import pytest

import quantd
from checks import eventually
from daemons import Daemon

TOKEN = "writer-0123456789abcdef"
# Owns its weights as the layers of quantd.torch do, without needing torch.
PROGRAM = """if True:
    import sys, quantd
    client = quantd.connect(sys.argv[1], token=sys.stdin.readline())
    weights = [client.quantize_and_put([[1.0]], "w8a16")[0] for _ in range(3)]
    for weight in weights:
        client._owned_weights.add(weight, client, client.delete)
    client._owned_weights.end(weights[0].id)
    print("ready", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
def test_a_killed_process_leaves_no_weight_of_its_own_and_all_others(tmp_path, number):
    (tokens := tmp_path / "tokens").write_text(f"read-write {TOKEN}\n")
    with (
        Daemon("--devices", "cpu", "--token-file", tokens) as daemon,
        quantd.connect(daemon.address, token=TOKEN) as client,
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM, daemon.address],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as owner,
    ):
        other, _ = client.quantize_and_put([[1.0]], "w8a16")
        print(TOKEN, file=owner.stdin, flush=True)
        assert owner.stdout.readline() == "ready\n"
        assert len(client.list_weights()) == 3
        os.killpg(owner.pid, number)
        eventually(lambda: client.list_weights() == [other])

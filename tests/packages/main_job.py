"""The main job, as a user with only the installed packages would do it. Checks each result.

Prints where the client and the daemon came from, and their versions, as JSON.
"""

import json
import struct
import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np

import quantd

N, K, GROUP = 256, 512, 128


def read_awq(tensors):
    """The [N, K] matrix that AWQ's tensors mean. Each word holds eight outputs, the even first."""
    shifts = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7])
    codes, zeros = (
        (tensors[name][..., None] >> shifts & 15).reshape(-1, N) for name in ("qweight", "qzeros")
    )
    steps = (codes - zeros.repeat(GROUP, 0)).astype(np.float16)
    return (steps * tensors["scales"].repeat(GROUP, 0)).T.astype(np.float64)


def assert_rounds(w, rounded):
    """Half of one of 15 steps over a group's range, and what float16 adds to scale and product."""
    groups = w.astype(np.float64).reshape(N, -1, GROUP)
    bound = np.ptp(groups, axis=2, keepdims=True) * (1 / 30 + 2**-9)
    assert (abs(rounded.reshape(groups.shape) - groups) <= bound).all()


def save_file(path, name, w):
    header = {name: {"dtype": "F16", "shape": w.shape, "data_offsets": [0, w.nbytes]}}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + w.tobytes())


def load_file(path, prefix):
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    return {
        name.removeprefix(prefix): np.frombuffer(
            data[start:][slice(*entry["data_offsets"])], {"F16": "f2", "I32": "i4"}[entry["dtype"]]
        ).reshape(entry["shape"])
        for name, entry in json.loads(data[8:start]).items()
        if name.startswith(prefix)
    }


def children():
    listings = Path("/proc/self/task").glob("*/children")
    return [pid for listing in listings for pid in listing.read_text().split()]


def main():
    rng = np.random.default_rng(0)
    w, x = (rng.normal(size=(rows, K)).astype(np.float16) for rows in (N, 8))

    with quantd.local() as client:
        q = client.quantize(w, "w4a16", group_size=GROUP, symmetric=False)
        rounded = read_awq(client.pack(q, "awq"))
        y = client.gemm(x, client.put(q), out_dtype="float32")
        version = client.info().version
        (daemon,) = children()
        maps = Path(f"/proc/{daemon}/maps").read_text().splitlines()
    assert_rounds(w, rounded)
    # Each weight may be rounded to float16 or not. One wrong code moves an output by about 0.3.
    bound = 2**-11 * np.sqrt(np.square(x, dtype=np.float64) @ np.square(rounded).T) * 4
    assert (abs(y - x.astype(np.float64) @ rounded.T) <= bound).all()

    source, target = Path("model.safetensors"), Path("model-awq.safetensors")
    save_file(source, "up.weight", w)
    flags = ["--scheme=w4a16", "--layout=awq", "--method=rtn"]
    subprocess.run(["quantctl", "quantize", source, target, *flags], stdout=2, check=True)
    assert (read_awq(load_file(target, "up.")) == rounded).all()

    versions = [version, quantd.__version__, metadata.version("quantd")]
    for program in ("quantd", "quantctl"):
        versions.append(subprocess.check_output([program, "--version"], text=True).split()[1])
    mapped = sorted({line.split(maxsplit=5)[-1] for line in maps if " r-xp " in line})
    print(json.dumps({"client": quantd.__file__, "daemon": mapped, "versions": versions}))


if __name__ == "__main__":
    main()

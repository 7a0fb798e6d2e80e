"""What can be said of the image without building it. tests/system/test_image.py builds it."""

import os
import re
import shutil
import subprocess

import pytest

from samples import ROOT


@pytest.mark.skipif(not (ROOT / "dev").exists(), reason="needs a checkout")
def test_the_images_library_path_leads_the_daemon_to_a_driver_where_gke_mounts_it(tmp_path):
    """Any library can stand in, since the loader looks for a preload as it does for a dlopen."""

    def libraries(**variables):
        environment = os.environ | {"LD_TRACE_LOADED_OBJECTS": "1"} | variables
        return subprocess.check_output(["quantd"], env=environment, text=True)

    last_stage = (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    folders = re.search(r"LD_LIBRARY_PATH=(\S+)", last_stage)[1].split(":")
    stand_in = tmp_path / "usr/local/nvidia/lib64/libcuda.so.1"
    stand_in.parent.mkdir(parents=True)
    shutil.copy(re.search(r"libgcc_s\S* => (\S+)", libraries())[1], stand_in)
    path = ":".join(f"{tmp_path}{folder}" for folder in folders)
    assert str(stand_in) in libraries(LD_LIBRARY_PATH=path, LD_PRELOAD="libcuda.so.1")

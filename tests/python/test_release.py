"""One version number everywhere, and the record of the API that was released with it."""

import shutil
import subprocess

import pytest
import yaml

import quantd
from samples import ROOT

CHART = "deploy/helm/quantd/Chart.yaml"
VERSION = (ROOT / "VERSION").read_text().strip()

in_a_checkout = pytest.mark.skipif(not (ROOT / "dev").exists(), reason="needs a checkout")


def versions_of_chart(root):
    chart = yaml.safe_load((root / CHART).read_text())
    return {chart["version"], chart["appVersion"]}


def test_the_programs_the_api_the_metric_and_the_package_show_one_version(client, daemon):
    for program in ("quantd", "quantctl"):
        assert subprocess.getoutput(f"{program} --version") == f"{program} {VERSION}"
    assert client.info().version == VERSION
    assert daemon.metric("quantd_build_info", version=VERSION) == 1
    assert quantd.__version__ == VERSION


@in_a_checkout
def test_the_chart_has_that_version():
    assert versions_of_chart(ROOT) == {VERSION}, f"run ./dev release {VERSION}"


@in_a_checkout
@pytest.mark.skipif(not shutil.which("buf"), reason="needs buf, which ./dev lint installs")
class TestRelease:
    @pytest.fixture(autouse=True)
    def _copy(self, tmp_path):
        self.root = tmp_path
        shutil.copytree(ROOT / "proto", tmp_path / "proto")
        for name in ("scripts/release.sh", "client/python/quantd/VERSION", "VERSION", CHART):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / name, follow_symlinks=False)

    def edit(self, old, new):
        proto = self.root / "proto/quantd/v1/tensor.proto"
        assert old in proto.read_text()
        proto.write_text(proto.read_text().replace(old, new))

    def release(self, version):
        command = [self.root / "scripts/release.sh", version]
        return subprocess.run(command, capture_output=True, text=True)

    def versions(self):
        files = ("VERSION", "client/python/quantd/VERSION")
        return versions_of_chart(self.root) | {(self.root / f).read_text().strip() for f in files}

    def test_a_release_sets_every_version_and_binds_the_next_to_its_new_fields(self):
        self.edit("uint64 offset = 2;", "uint64 offset = 2; bool added = 99;")
        assert self.release("90.1.2").returncode == 0
        assert self.versions() == {"90.1.2"}
        self.edit("bool added = 99;", "")
        assert '"added"' in self.release("90.2.0").stdout

    @pytest.mark.parametrize("field", ["uint64 offset = 9;", "uint64 at = 2;", "bool offset = 2;"])
    def test_a_change_that_breaks_callers_is_refused(self, field):
        self.edit("uint64 offset = 2;", field)
        refusal = self.release("90.1.2")
        assert refusal.returncode == 1
        assert "BufferSlice" in refusal.stdout
        assert self.versions() == {VERSION}

    @pytest.mark.parametrize("version", ["1.2", "v1.2.0", "1.02.0", "1.2.0/x"])
    def test_a_malformed_version_is_refused(self, version):
        assert "no version" in self.release(version).stderr
        assert self.versions() == {VERSION}

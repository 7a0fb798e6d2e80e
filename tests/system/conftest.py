import pytest

from clusters import Cluster


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as made:
        yield made

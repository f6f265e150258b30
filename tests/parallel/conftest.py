import pytest

from tests.parallel.ranks import Ranks


@pytest.fixture(scope="package")
def ranks(tmp_path_factory):
    processes = Ranks(4, tmp_path_factory.mktemp("gloo"), "gloo")
    yield processes
    processes.close()

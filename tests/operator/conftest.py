import pytest

from tests.operator.control_plane import control_plane
from tests.operator.world import CHART


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as started:
        started.run("kubectl", "apply", "--server-side", "-f", CHART / "crds")
        started.run("kubectl", "wait", "--for=condition=Established", "crd", "--all", "--timeout=90s")
        yield started

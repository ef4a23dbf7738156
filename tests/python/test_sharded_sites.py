import pytest

from tests.python import sharded_scenarios
from tests.python.sharded_scenarios import PROCESSES, SCENARIOS
from tests.support.cluster import torchrun


@pytest.fixture(scope="module")
def launch(shared_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    process = torchrun(shared_server, PROCESSES, sharded_scenarios.__file__, folder)
    process.wait(seconds=600)
    return process


@pytest.mark.parametrize("name", [function.__name__ for function in SCENARIOS])
def test_sharded_sites(launch, name):
    assert launch.stdout.count(f"passed {name}\n") == PROCESSES, launch.stderr


def test_the_processes_exit_cleanly(launch):
    launch.succeeds()

from pathlib import Path

import pytest

from tests.python.ddp_scenarios import RANKS, SCENARIOS
from tests.support.cluster import torchrun


@pytest.fixture(scope="module")
def launch(shared_server):
    """One launch for all scenarios, because starting the ranks takes longer than running them."""
    script = Path(__file__).with_name("ddp_scenarios.py")
    process = torchrun(shared_server, RANKS, script)
    process.wait()
    return process


@pytest.mark.parametrize("name", [function.__name__ for function in SCENARIOS])
def test_ddp_hook(launch, name):
    assert launch.stdout.count(f"passed {name}\n") == RANKS, launch.stderr


def test_the_ranks_exit_cleanly(launch):
    launch.succeeds()

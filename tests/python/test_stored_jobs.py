"""Jobs and checkpoints that release a8798cb stored, with integers as floats and without runs."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import gradwire
from tests.python.models import small_net
from tests.python.stored_programs import WAYS, Program

STORED = Path(__file__).parents[1] / "data" / "jobs-2"


@pytest.fixture
def server(cluster, tmp_path):
    return cluster.server(state_dir=shutil.copytree(STORED / "server", tmp_path / "state"))


def parameters(state):
    return {name: t for name, t in state.items() if name.endswith(("weight", "bias"))}


@pytest.mark.parametrize("way", WAYS)
def test_a_stopped_job_goes_on_as_it_did_in_that_release(server, tmp_path, way):
    saved = torch.load(STORED / f"{way}.pt")
    server.jobs("export", way, tmp_path / "exported").succeeds()
    assert_close(load_file(tmp_path / "exported"), saved["exported"], rtol=0, atol=0)
    with gradwire.connect(server.address, way, 0, 1) as group:
        final = Program(group, way).second_half(saved)
    assert_close(parameters(final), parameters(saved["final"]))
    assert (final["bytes"].tolist(), final["mask"].tolist()) == ([0, 7, 255], [True, False])
    assert final["1.num_batches_tracked"] == 14


@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_starts_a_new_job(server, way):
    saved = torch.load(STORED / f"{way}.pt")
    with gradwire.connect(server.address, "new", 0, 1) as group:
        program = Program(group, way)
        program.optimizer.load_state_dict(saved["optimizer"])
        assert program.net.bytes.tolist() == [0, 7, 255]
        first, stored = small_net()[0].weight, saved["model"]["0.0.weight"]
        assert (program.net[0][0].weight - stored).norm() < 0.5 * (first - stored).norm()
        final = program.second_half(saved)
    assert final["1.num_batches_tracked"] == 14


def test_a_finished_job_stays_exportable_when_a_new_run_begins(server, tmp_path):
    with gradwire.connect(server.address, "finished", 0, 1) as group:
        Program(group, "auto").train(range(3)).optimizer.finish()
    server.jobs("export", "finished", tmp_path / "exported", "--run", "1").succeeds()
    expected = torch.load(STORED / "auto.pt")["final"]
    assert_close(parameters(load_file(tmp_path / "exported")), parameters(expected))

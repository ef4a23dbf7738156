"""When gradwire-worker goes on with a run, begins another, refuses, or reports that it failed."""

import json
import signal

import numpy as np
import pytest

from tests.support.cluster import agreed_hash, wait_until
from tests.support.datasets import write_table


@pytest.fixture
def tables(tmp_path):
    """Two with the same inputs and opposite labels."""
    inputs = np.random.default_rng(0).normal(size=(200, 8))
    return [write_table(tmp_path / str(s), inputs, (s * inputs[:, 0] > 0) * 1) for s in (1, -1)]


@pytest.fixture
def train(cluster, server, tables):
    usual = {"data": tables[0], "hidden": 16, "rounds": 30}
    return lambda **options: cluster.worker(server, **usual | options)


def test_other_data_or_settings_after_the_end_train_what_a_new_job_would(train, tables):
    train().succeeds()
    changes = [{"data": tables[1]}, {"lr": 0.1}, {"compressor": "dgc", "lr": 0.1}, {"hidden": 8}]
    for number, change in enumerate(changes):
        agreed_hash([train(**change), train(job=f"new-{number}", **change)])
    assert train(**changes[-1]).summary()["pushed_rounds"] == 0
    assert train(**changes[-1], resume="no").summary()["pushed_rounds"] == 30


def test_a_stopped_run_with_other_data_is_refused_until_resume_decides(train, server, tables):
    stopped = train(rounds=10**8)
    server.await_round(40)
    stopped.signal(signal.SIGTERM)
    stopped.fails_with("stopped by a signal")
    train(data=tables[1]).fails_with("--resume yes to go on or --resume no")
    train(resume="yes", compressor="none").fails_with("leave that flag out")
    end = server.round() + 5
    assert train(data=tables[1], rounds=end, resume="yes").summary()["pushed_rounds"] <= 5


def test_a_finished_checkpoint_is_not_passed_off_as_the_model_of_other_data(
    train, tables, tmp_path
):
    kept = {"checkpoint": tmp_path / "checkpoint"}
    train(**kept).succeeds()
    assert "already finished" in train(**kept).succeeds().stdout
    other = {"data": tables[1]}
    train(**kept, **other).fails_with("finished with other data or settings; give --resume no")
    agreed_hash([train(**kept, **other, resume="no"), train(job="new", **other)])
    assert "already finished" in train(**kept, **other).succeeds().stdout


@pytest.mark.parametrize(
    "recipe",
    [
        {"compressor": "dgc", "density": 0.1, "warmup_rounds": 3, "outer_rate": 0.5, "guard": 0},
        {"compressor": "signsgd"},
    ],
    ids=lambda recipe: recipe["compressor"],
)
def test_flags_that_are_not_given_follow_the_run(train, tmp_path, recipe):
    options = {"decay_rounds": 40, "checkpoint": tmp_path / "checkpoint"}
    train(**options, **recipe).succeeds()
    assert "already finished" in train(decay_rounds=40).succeeds().stdout
    agreed_hash([train(rounds=40, **options), train(job="straight", rounds=40, **recipe)])


def test_more_steps_under_auto_are_trained_with_a_checkpoint_or_without(train, tmp_path):
    options = {"recipe": "auto", "rounds": None}
    train(steps=20, **options).succeeds()
    options["checkpoint"] = tmp_path / "checkpoint"
    assert train(steps=30, **options).summary()["steps"] == 30
    assert train(steps=40, **options).summary()["steps"] == 40


def test_a_finished_worker_leaves_a_finished_job_and_prints_no_warning(train, server):
    assert train(quiet=True).succeeds().stderr == ""
    wait_until(
        lambda: json.loads(server.jobs("show", "test").succeeds().stdout)["state"] == "finished"
    )


def test_a_run_that_blew_up_fails_again_when_it_is_restarted_and_saves_nothing(train, tmp_path):
    options = {"compressor": "signsgd", "lr": 30, "decay_rounds": 0, "save": tmp_path / "weights"}
    for _ in range(2):
        train(**options).fails_with("training diverged: the training loss ends at")
    assert not options["save"].exists()


@pytest.mark.parametrize(
    ("compressor", "cause"), [("none", "the same scores"), ("signsgd", "after a rise to")]
)
def test_a_model_whose_units_have_died_has_diverged(cluster, server, compressor, cause):
    cluster.worker(server, hidden="4,4", compressor=compressor, lr=2, rounds=100).fails_with(cause)


@pytest.mark.parametrize(
    "options",
    [
        {"task": "rlhf", "lr": 3},
        {"task": "denoise", "lr": 1, "variance_batches": 2},
        {"task": "experts", "compressor": "signsgd", "lr": 1},
        {"task": "regress", "step_size": 3},
    ],
    ids=lambda options: options["task"],
)
def test_every_task_fails_when_its_loss_blows_up(cluster, server, options):
    cluster.worker(server, rounds=10, **options).fails_with("diverged")


def test_a_high_loss_on_the_test_set_or_at_a_small_site_is_no_divergence(
    cluster, server, tables, tmp_path
):
    inputs, labels = (np.load(tables[1] / f"{name}_train.npy") for name in "xy")
    contrary = write_table(tmp_path / "contrary", inputs[:4], labels[:4])
    np.save(tables[0] / "y_test.npy", labels)
    options = {"model": "logistic", "compressor": "none", "lr": 0.5, "rounds": 100}
    workers = [
        cluster.worker(server, r, 2, data=d, **options) for r, d in enumerate((tables[0], contrary))
    ]
    assert min(worker.summary()["test_loss"] for worker in workers) > 4 * np.log(2)

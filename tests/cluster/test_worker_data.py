"""How gradwire-worker divides, weighs and standardises the data of its sites."""

import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from tests.support.cluster import agreed_hash
from tests.support.datasets import write_table

# Whole batches and no compression, so that a run is gradient descent on the data that it uses.
EXACT = {"model": "logistic", "compressor": "none", "batch_size": 48, "rounds": 20, "lr": 0.1}


def metadata_of(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


def statistics_of(path):
    return [np.array(json.loads(metadata_of(path)[f"input_{k}"])) for k in ("mean", "deviation")]


def sites(cluster, server, folders, **options):
    count = len(folders)
    return [cluster.worker(server, r, count, data=f, **options) for r, f in enumerate(folders)]


def test_sites_of_any_size_with_their_own_or_shared_data_give_the_pooled_model(
    cluster, server, tmp_path
):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(48, 5)) * [1, 1e-3, 50, 1e3, 1]
    inputs[:12] += 3 * inputs.std(0)
    labels = np.concatenate([random.integers(4, size=12), random.integers(2, size=36)])
    rows = {"small": slice(12), "shared": slice(12, 44), "tiny": slice(44, 48), "all": slice(48)}
    data = {name: write_table(tmp_path / name, inputs[r], labels[r]) for name, r in rows.items()}
    apart, pooled = tmp_path / "apart", tmp_path / "pooled"
    folders = [data[name] for name in ("shared", "small", "shared", "tiny")]
    agreed_hash(sites(cluster, server, folders, save=apart, **EXACT))
    cluster.worker(server, job="pooled", data=data["all"], save=pooled, **EXACT).succeeds()
    expected = safetensors.numpy.load_file(pooled)
    assert expected["fc1.weight"].shape == (4, 5)
    for name, tensor in safetensors.numpy.load_file(apart).items():
        np.testing.assert_allclose(tensor, expected[name], rtol=0, atol=1e-5)


def test_each_column_is_standardised_over_all_sites_whatever_its_offset(cluster, server, tmp_path):
    random = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [300, 100, 200])
    telling = labels + 0.1 * random.normal(size=600)
    noise = 1e6 * random.normal(size=600)
    inputs = np.stack([1e9 + telling, noise, np.zeros(600), np.full(600, 1e30), labels == 0], 1)
    parts = (slice(300), slice(300, 600))
    folders = [write_table(tmp_path / str(p.stop), inputs[p], labels[p]) for p in parts]
    saved = tmp_path / "saved"
    for worker in sites(cluster, server, folders, hidden=16, rounds=150, density=0.1, save=saved):
        assert worker.summary()["test_accuracy"] > 0.97
    mean, deviation = statistics_of(saved)
    np.testing.assert_allclose(mean, inputs.mean(0), rtol=1e-12)
    np.testing.assert_allclose(deviation, [telling.std(), noise.std(), 1, 1e30, 0.5], rtol=1e-4)


def test_images_have_one_mean_and_deviation_for_the_job(cluster, server, small_arrays, tmp_path):
    images, labels = small_arrays["train-images"][:90].copy(), small_arrays["train-labels"][:90]
    images[:30] //= 4
    parts = (slice(30), slice(30, 90))
    folders = [write_table(tmp_path / str(p.stop), images[p], labels[p]) for p in parts]
    agreed_hash(sites(cluster, server, folders, rounds=1, save=tmp_path / "saved"))
    assert statistics_of(tmp_path / "saved") == pytest.approx([images.mean(), images.std()])


def test_an_export_gives_the_workers_outputs_after_a_crash_of_the_server(cluster, tmp_path):
    server = cluster.server(state_dir=tmp_path / "state")
    random = np.random.default_rng(0)
    labels = random.integers(2, size=200)
    inputs = (labels[:, None] + random.normal(size=(200, 3))) * [1e-3, 1, 1e3] + [5, -40, 0]
    data = write_table(tmp_path / "table", inputs, labels)
    loss = cluster.worker(server, data=data, **EXACT).summary()["test_loss"]
    server.process.kill()
    server.start().jobs("export", "test", exported := tmp_path / "exported").succeeds()
    assert metadata_of(exported)["input_transform"] == "(x - input_mean) / input_deviation"
    mean, deviation = statistics_of(exported)
    weights = safetensors.numpy.load_file(exported)
    logits = (inputs - mean) / deviation @ weights["fc1.weight"].T + weights["fc1.bias"]
    losses = np.logaddexp(*logits.T) - logits[range(200), labels]
    assert losses.mean() == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(("task", "other"), [("train", {"seed": 1}), ("gossip", {"split": "none"})])
def test_ranks_that_would_divide_shared_data_differently_are_refused(cluster, server, task, other):
    options = {"task": task, "rounds": 2}
    (flag,) = other
    pair = [
        cluster.worker(server, 0, 2, **options),
        cluster.worker(server, 1, 2, **options | other),
    ]
    for worker in pair:
        worker.fails_with(f"ranks 0 and 1 hold the same examples but differ in --{flag}")
    for worker in cluster.workers(server, 2, **options | other):
        worker.succeeds()


def test_a_site_that_comes_late_trains_on_all_of_its_data_as_do_the_others(cluster, tmp_path):
    server = cluster.server(lease_seconds=1)
    random = np.random.default_rng(0)
    # The labels are arbitrary, so only an example that was trained on is classified rightly.
    first, late, wider = (
        write_table(tmp_path / name, random.normal(size=(40, 64)), np.arange(40) % classes)
        for name, classes in (("first", 10), ("late", 10), ("wider", 11))
    )
    options = {"world_size": 2, "min_workers": 1, "compressor": "none", "hidden": 64}
    assert cluster.worker(server, data=first, rounds=80, **options).summary()["test_accuracy"] == 1
    options |= {"rank": 1, "rounds": 400}
    cluster.worker(server, data=wider, **options).fails_with("--resume no --classes 11")
    assert cluster.worker(server, data=late, **options).summary()["test_accuracy"] == 1


def test_sites_with_their_own_rows_solve_the_pooled_regression(cluster, server, tmp_path):
    random = np.random.default_rng(0)
    features, targets = random.normal(size=(60, 3)), random.normal(size=60)
    workers = []
    for rank, rows in enumerate((slice(10), slice(10, 60))):
        files = {name: tmp_path / f"{name}-{rank}.npy" for name in ("features", "targets")}
        np.save(files["features"], features[rows])
        np.save(files["targets"], targets[rows])
        workers.append(cluster.worker(server, rank, 2, task="regress", rounds=600, **files))
    for worker in workers:
        pooled = np.linalg.lstsq(features, targets)[0]
        np.testing.assert_allclose(worker.summary()["weights"], pooled, rtol=0, atol=1e-7)

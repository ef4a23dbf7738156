import gzip
import io

import numpy as np
import pytest

from tests.support.datasets import idx_bytes, write_npy_folder


def npy_bytes(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.fixture
def arrays(small_arrays):
    return {name: array[:64] for name, array in small_arrays.items()}


def test_every_way_of_storing_the_same_data_trains_the_same(cluster, server, arrays, tmp_path):
    def keras_name(name):
        part, content = name.split("-")
        return f"{'X' if content == 'images' else 'y'}_{part}.npy"

    def one_hot(array):
        return np.eye(10, dtype="f2")[array] if array.ndim == 1 else array.reshape(64, -1)

    forms = {
        "npy": lambda name, a: {f"{name}.npy": npy_bytes(a)},
        "idx": lambda name, a: {f"{name}-idx-ubyte": idx_bytes(a)},
        "idx-int32": lambda name, a: {f"{name}.idx": idx_bytes(a.astype("i4"))},
        "gzip": lambda name, a: {f"{name}.gz": gzip.compress(idx_bytes(a))},
        "both": lambda name, a: {name: idx_bytes(a), f"{name}.gz": b"", f"._{name}": b""},
        "keras": lambda name, a: {keras_name(name): npy_bytes(a.astype("i8")[..., None])},
        "fortran": lambda name, a: {f"{name}.npy": npy_bytes(np.asfortranarray(a, ">f8"))},
        "one-hot": lambda name, a: {f"{name}.npy": npy_bytes(one_hot(a))},
    }
    workers = {}
    for form, files_of in forms.items():
        (tmp_path / form).mkdir()
        for name, array in arrays.items():
            for file, contents in files_of(name, array).items():
                (tmp_path / form / file).write_bytes(contents)
        workers[form] = cluster.worker(
            server, job=form, data=tmp_path / form, model="cnn", rounds=2
        )
    hashes = {form: worker.summary()["weights_sha256"] for form, worker in workers.items()}
    assert hashes == dict.fromkeys(forms, hashes["npy"])


def test_tabular_data_of_any_width_and_scale_is_learnt(cluster, server, tmp_path):
    random = np.random.default_rng(0)
    inputs = random.normal(1e4, 50, (1200, 7))
    labels = inputs[:, :3].argmax(1)
    parts = {"train": slice(1000), "test": slice(1000, None)}
    arrays = {f"{part}_x": inputs[rows] for part, rows in parts.items()}
    arrays |= {f"{part}_y": labels[rows] for part, rows in parts.items()}
    data = write_npy_folder(tmp_path / "table", arrays)
    assert cluster.worker(server, data=data, rounds=300).summary()["test_accuracy"] > 0.85
    cluster.worker(server, data=data, model="cnn").fails_with("needs examples with rows")


def test_damaged_data_gets_one_clear_error_and_starts_no_job(cluster, server, arrays, tmp_path):
    images = arrays["train-images"]
    packed = gzip.compress(idx_bytes(images))
    cases = [
        ("train-images", idx_bytes(images)[:-1], "promises 50176 bytes of data, but it has 50175"),
        ("train-images", b"\0\0\x08\x03" + b"\xff" * 12, "but it has 0"),
        ("train-images", packed[:-20], "gzip data is truncated"),
        ("train-images", packed[:-8] + bytes(8), "gzip data is damaged"),
        ("train-images", b"label,pixel1\n", "neither an IDX nor a .npy"),
        ("train-images", npy_bytes(images * np.nan), "element 0 is not a finite"),
        ("train-images", npy_bytes(images[:9]), "has 9 examples but"),
        ("test-images", npy_bytes(images[:, :9]), "test examples [9, 28]"),
        ("train-labels", npy_bytes(np.array(["cat"] * 64)), "must be integers or floats"),
        ("train-labels", npy_bytes(np.full(64, -1)), "label 0 is -1"),
        ("train-labels", npy_bytes(np.full(64, 0.5)), "label 0 is 0.5"),
        ("test-labels", None, "has no test labels"),
    ]
    for number, (name, contents, cause) in enumerate(cases):
        path = write_npy_folder(tmp_path / str(number), arrays) / f"{name}.npy"
        path.unlink()
        if contents is not None:
            path.write_bytes(contents)
        cluster.worker(server, data=path.parent).fails_with(cause)
    cluster.worker(server, data=tmp_path / "nowhere").fails_with("No such file")
    assert server.metric("gradwire_jobs") == 0

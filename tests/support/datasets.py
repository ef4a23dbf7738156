"""Fashion-MNIST as arrays, and folders of data for gradwire-worker."""

import gzip
import os
import struct
from pathlib import Path

import numpy as np

NAMES = ("train-images", "train-labels", "test-images", "test-labels")


def fashion_mnist(train=60000, test=10000):
    folder = Path(os.environ["GRADWIRE_FASHION_MNIST"])

    def read(name, count, shape):
        with gzip.open(folder / f"{name}-idx{1 + len(shape)}-ubyte.gz") as file:
            file.read(8 + 4 * len(shape))
            data = file.read(count * int(np.prod(shape)))
        return np.frombuffer(data, np.uint8).reshape(count, *shape).copy()

    return {
        "train-images": read("train-images", train, (28, 28)),
        "train-labels": read("train-labels", train, ()),
        "test-images": read("t10k-images", test, (28, 28)),
        "test-labels": read("t10k-labels", test, ()),
    }


def idx_bytes(array):
    code = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}[array.dtype.str[1:]]
    header = struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_table(folder, inputs, labels):
    """The test set is the training set."""
    arrays = {"x_train": inputs, "y_train": labels, "x_test": inputs, "y_test": labels}
    return write_npy_folder(folder, arrays)


def write_npy_folder(folder, arrays):
    folder.mkdir()
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder

"""Train one PyTorch model on machines joined by slow links."""

from gradwire._native import VERSION as __version__
from gradwire.codec import ErrorFeedback, decode, encode, nominal_bits
from gradwire.compressors import DGC, STC, Compressor, Dense, SignSGD
from gradwire.ddp import HookState, ddp_hook
from gradwire.errors import ArgumentError, DataError, Error, Timeout
from gradwire.group import Group, connect
from gradwire.optimizer import DistributedOptimizer

__all__ = [
    "DGC",
    "STC",
    "ArgumentError",
    "Compressor",
    "DataError",
    "Dense",
    "DistributedOptimizer",
    "Error",
    "ErrorFeedback",
    "Group",
    "HookState",
    "SignSGD",
    "Timeout",
    "__version__",
    "connect",
    "ddp_hook",
    "decode",
    "encode",
    "nominal_bits",
]

"""Graphs for neighbour averaging; docs/decentralised.md describes the builders."""

import os
from typing import Any

import torch

from gradwire import _native
from gradwire._arguments import real, whole
from gradwire.errors import ArgumentError

__all__ = [
    "Graph",
    "complete",
    "exponential",
    "from_edge_list",
    "from_networkx",
    "from_weights",
    "grid",
    "ring",
    "star",
    "symmetric_exponential",
]


class Graph:
    """A strongly connected directed graph with weights, from one of this module's functions."""

    def __init__(self, native: _native.Graph) -> None:
        self._native = native

    @property
    def size(self) -> int:
        return self._native.size

    @property
    def weights(self) -> torch.Tensor:
        """A float64 copy, with a row for each sender and a column for each receiver."""
        flat = torch.tensor(self._native.weights(), dtype=torch.float64, device="cpu")
        return flat.view(self.size, self.size)

    def in_neighbors(self, rank: int) -> list[int]:
        return self._native.in_neighbors(self._rank(rank))

    def out_neighbors(self, rank: int) -> list[int]:
        return self._native.out_neighbors(self._rank(rank))

    def spectral_gap(self) -> float:
        """1 minus the second largest magnitude of an eigenvalue. A larger gap mixes faster."""
        return self._native.spectral_gap()

    def one_peer(self, rank: int, step: int) -> dict[str, Any]:
        """The arguments of `neighbor_allreduce` when each rank sends to one neighbour a step."""
        own, sources, destinations = self._native.one_peer(
            self._rank(rank), whole("step", step, 0, 2**63)
        )
        return {"self_weight": own, "src_weights": dict(sources), "dst_ranks": destinations}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._native.weights() == other._native.weights()

    def __repr__(self) -> str:
        return f"<gradwire.topology.Graph of {self.size} ranks>"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_weights, (self.weights.tolist(),)

    def _rank(self, rank: int) -> int:
        return whole("rank", rank, 0, self.size - 1)


def exponential(size: int, base: int = 2) -> Graph:
    return Graph(_native.Graph.exponential(whole("size", size), whole("base", base)))


def symmetric_exponential(size: int, base: int = 4) -> Graph:
    return Graph(_native.Graph.symmetric_exponential(whole("size", size), whole("base", base)))


def ring(size: int, one_way: bool = False) -> Graph:
    return Graph(_native.Graph.ring(whole("size", size), bool(one_way)))


def complete(size: int) -> Graph:
    return Graph(_native.Graph.complete(whole("size", size)))


def grid(size: int, rows: int | None = None) -> Graph:
    given = None if rows is None else whole("rows", rows)
    return Graph(_native.Graph.grid(whole("size", size), given))


def star(size: int, hub: int = 0) -> Graph:
    return Graph(_native.Graph.star(whole("size", size), whole("hub", hub)))


def from_weights(weights: Any) -> Graph:
    """A square tensor, array or list of lists, whose columns each add up to 1."""
    try:
        matrix = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"weights must be a square matrix of numbers: {error}") from None
    if matrix.dim() != 2 or matrix.size(0) != matrix.size(1):
        raise ArgumentError(f"weights must be a square matrix, not of shape {list(matrix.shape)}")
    size = whole("the number of ranks", len(matrix), 1, _native.MAX_GRAPH_RANKS)
    return Graph(_native.Graph.from_weights(size, matrix.flatten().tolist()))


def from_networkx(graph: Any) -> Graph:
    """The nodes, in sorted order, are the ranks. An edge's weight is its "weight" attribute."""
    try:
        ranks = {node: rank for rank, node in enumerate(sorted(graph.nodes))}
        given = list(graph.to_directed().edges(data="weight"))
    except (AttributeError, TypeError) as error:
        raise ArgumentError(f"graph must be a networkx graph of sortable nodes: {error}") from None
    edges = [(ranks[a], ranks[b], w if w is None else real("weight", w)) for a, b, w in given]
    return Graph(_native.Graph.from_edges(len(ranks), edges))


def from_edge_list(
    path: str | os.PathLike[str], size: int | None = None, undirected: bool = False
) -> Graph:
    """A file with a sender, a receiver and perhaps a weight on each line."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"path must be a path, not {path!r}")
    given = None if size is None else whole("size", size)
    return Graph(_native.Graph.read_edge_list(os.fsencode(path), given, bool(undirected)))


def _as_graph(graph: Any, size: int) -> Graph:
    if isinstance(graph, Graph):
        return graph
    if isinstance(graph, str | os.PathLike):
        return from_edge_list(graph, size)
    return from_networkx(graph) if hasattr(graph, "nodes") else from_weights(graph)

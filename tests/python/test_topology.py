"""Graphs, without a server."""

import copy

import networkx
import pytest
import torch

from gradwire import topology
from tests.support.reference import doubles, reference

RING = "0 1\n1 0\n1 2\n2 1\n2 0\n0 2\n"


def test_the_builders_give_the_reference_weights():
    for case in reference("topology"):
        graph = getattr(topology, case["graph"])(case["size"])
        torch.testing.assert_close(graph.weights, doubles(case["weights"]), rtol=0, atol=1e-12)


def test_the_builders_options_and_the_neighbour_lists():
    assert topology.exponential(27, base=3).out_neighbors(0) == [1, 3, 9]
    assert topology.exponential(8).in_neighbors(1) == [0, 5, 7]
    assert topology.symmetric_exponential(16).out_neighbors(0) == [1, 4, 12, 15]
    assert topology.ring(5, one_way=True).in_neighbors(0) == [4]
    assert topology.grid(6, rows=3).out_neighbors(2) == [0, 3, 4]
    assert topology.star(4, hub=2).out_neighbors(3) == [2]
    assert copy.deepcopy(topology.grid(6)) == topology.grid(6) != topology.ring(6)


def test_the_one_peer_schedule_takes_the_out_neighbours_in_turn():
    graph = topology.exponential(8)
    assert [graph.one_peer(6, step)["dst_ranks"] for step in range(4)] == [[7], [0], [2], [7]]
    assert graph.one_peer(0, 1) == {"self_weight": 0.5, "src_weights": {6: 0.5}, "dst_ranks": [2]}
    assert topology.star(3).one_peer(2, 0)["src_weights"] == {}
    assert topology.ring(1).one_peer(0, 5) == {"self_weight": 1, "src_weights": {}, "dst_ranks": []}


def test_the_spectral_gap_matches_the_eigenvalues():
    random = torch.rand(9, 9, generator=torch.Generator().manual_seed(0)) ** 8
    graphs = [
        topology.from_weights(random / random.sum(0)),
        topology.from_weights([[0, 1], [1, 0]]),
    ]
    builders = (
        topology.exponential,
        topology.ring,
        topology.complete,
        topology.grid,
        topology.star,
    )
    graphs += [build(size) for build in builders for size in (2, 7, 16)]
    for graph in graphs:
        second = torch.linalg.eigvals(graph.weights).abs().sort().values[-2]
        assert graph.spectral_gap() == pytest.approx(1 - second.item(), abs=1e-9)


def test_networkx_graphs_get_weights_or_keep_their_own():
    assert topology.from_networkx(networkx.grid_2d_graph(2, 3)) == topology.grid(6)
    cycle = networkx.cycle_graph(4, networkx.DiGraph)
    assert topology.from_networkx(cycle) == topology.ring(4, one_way=True)
    networkx.set_edge_attributes(cycle, 0.25, "weight")
    assert topology.from_networkx(cycle).weights[:, 1].tolist() == [0.25, 0.75, 0, 0]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: topology.from_weights([[1, 0], [0, 1]]), "not strongly connected"),
        (lambda: topology.from_weights([[1, 0.5], [0, 0.5]]), "from rank 1 ever reaches rank 0"),
        (lambda: topology.from_weights([[1.5, 0.5], [-0.5, 0.5]]), "must not be negative"),
        (lambda: topology.from_weights([[0.5, 0.5], [0.6, 0.5]]), "not stochastic.*rank 0.*1.1"),
        (lambda: topology.from_weights([[torch.nan]]), "must not be negative"),
        (lambda: topology.from_weights([[1, 0]]), "square"),
        (lambda: topology.ring(0), "1 to 1024 ranks"),
        (lambda: topology.complete(10**6), "1 to 1024 ranks"),
        (lambda: topology.exponential(4, base=1), "base"),
        (lambda: topology.grid(6, rows=4), "cannot have 4 rows"),
        (lambda: topology.star(3, hub=3), "hub"),
        (lambda: topology.ring(3).in_neighbors(3), "rank must be"),
    ],
)
def test_bad_graphs_are_refused_with_the_cause(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


@pytest.mark.parametrize(
    "saved",
    [
        RING.replace(" ", ",").encode(),
        RING.replace(" ", "\t").replace("\n", "\r\n").encode(),
        RING.replace(" ", "; ").replace("\n", ";;\r").encode(),
        ("source,target\n" + RING.replace(" ", ",")).encode("utf-8-sig"),
        ("My ring\n\n# comment\n" + RING.replace("\n", "\n\n")).encode("utf-16"),
        ('"from","to"\n"' + RING.replace(" ", '","').replace("\n", '"\n"')[:-1]).encode(),
        RING.replace(" ", ";").replace("\n", ";0,333333333333\n").encode(),
    ],
)
def test_an_edge_list_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "edges").write_bytes(saved)
    graph = topology.from_edge_list(tmp_path / "edges")
    torch.testing.assert_close(graph.weights, topology.ring(3).weights, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 1\n\n1 x\n", 'line 3: "x" is not a rank'),
        ("0 1\n1 3\n", 'line 2: "3" is not a rank from 0 to 2'),
        ("0,1\n1,,2\n", 'line 2: "" is not a rank'),
        ("0 1\n2\n", "line 2: expected a sender"),
        ("0 1 0.5\n1 0\n", "line 2: give all edges a weight"),
        ("0 1 -1\n", 'line 1: "-1" is not a weight'),
        ("callee,caller\n1,0\n2,1\n0,2\n", "line 1: name the columns sender, receiver"),
        ("to,from\n1,0,0.5\n", "line 2: it has 3 values, and line 1 names 2 columns"),
        ("O 1\n1 2\n2 0\n", 'line 1: "O" is not a rank'),
        ("1 2\n2 1\n", "ranks count from 0"),
        ("0 1\n1 2\n", "not strongly connected"),
        ("", "no edges"),
    ],
)
def test_a_bad_edge_list_names_the_line(tmp_path, text, cause):
    (tmp_path / "edges").write_text(text)
    with pytest.raises(ValueError, match=cause):
        topology.from_edge_list(tmp_path / "edges", size=3)


@pytest.mark.parametrize(
    "text",
    [
        "target,source\n1,0\n2,1\n0,2\n",
        "dest,src\n1,0\n2,1\n0,2\n",
        "to_rank\tfrom_rank\n1\t0\n2\t1\n0\t2\n",
        'Ring of 3\n\n"To rank";"From rank"\n1;0\n2;1\n0;2\n',
        "# ToNodeId FromNodeId\n1 0\n2 1\n0 2\n",
        "weight,dst,src\n0.5,1,0\n0.5,2,1\n0.5,0,2\n",
        ",source,target\n0,0,1\n1,1,2\n2,2,0\n",
        "src,dst,weight,note\n0,1,0.5,a\n1,2,0.5,b\n2,0,0.5,c\n",
        "target,source\n#0,1\n1,0\n2,1\n0,2\n",
        "target,source\n# from to\n1,0\n2,1\n0,2\n",
        "# weight from i to j\n0 1 0.5\n1 2 0.5\n2 0 0.5\n",
        "source,target,weight,x1,x2\n0,1,0.5,7,8\n1,2,0.5,7,8\n2,0,0.5,7,8\n",
        "node1,node2\n0,1\n1,2\n2,0\n",
        "My ring\n0,1\n1,2\n2,0\n",
        "0 1 {}\n1 2 {}\n2 0 {}\n",
        "0 1 {'weight': 0.5}\n1 2 {'weight': 0.5}\n2 0 {'weight': 0.5}\n",
        "0 -> 1\n1 -> 2\n2 -> 0\n",
    ],
)
def test_a_one_way_ring_keeps_its_direction(tmp_path, text):
    (tmp_path / "edges").write_text(text)
    graph = topology.from_edge_list(tmp_path / "edges")
    assert [graph.out_neighbors(rank) for rank in range(3)] == [[1], [2], [0]]


def test_undirected_lines_link_both_ways(tmp_path):
    (tmp_path / "edges").write_text("0 1\n0 2\n0 3\n")
    assert topology.from_edge_list(tmp_path / "edges", undirected=True) == topology.star(4)

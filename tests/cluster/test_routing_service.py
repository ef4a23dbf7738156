"""Whole matrices, from a client that has only the server's reflection."""

import json
import re
import subprocess

import numpy as np
import pytest

from tests.support.cluster import wait_until
from tests.support.reference import reference

CASE = reference("sinkhorn")[1]
MATRIX = {"shape": [16, 4], "logits": np.ravel(CASE["logits"]).tolist()}


def command_for(server):
    return ["grpcurl", "-plaintext", "-d", "@", server.address, "gradwire.v1.RoutingService/Solve"]


def solve(server, *requests):
    """The answers, and the error if there is one."""
    text = "\n".join(map(json.dumps, requests))
    done = subprocess.run(
        command_for(server), input=text, text=True, capture_output=True, timeout=60
    )
    return json.loads("[" + re.sub(r"}\n{", "},{", done.stdout) + "]"), done.stderr


def test_one_message_balances_or_routes_a_matrix(server):
    (balanced,), _ = solve(server, MATRIX | {"tolerance": 1e-12})
    np.testing.assert_allclose(balanced["log_plan"], np.ravel(CASE["log_plan"]), rtol=0, atol=1e-8)
    assert balanced["problems"][0]["converged"]
    (routed,), _ = solve(server, MATRIX | {"k": 2})
    assert np.bincount(routed["experts"]).tolist() == [8] * 4
    assert len(routed["gates"]) == 32
    assert server.metric("gradwire_routing_problems_total") == 2
    assert server.metric("gradwire_routing_load_imbalance") == 1


def test_a_large_matrix_travels_in_several_messages(server):
    logits = np.random.default_rng(0).integers(-3, 4, 70_000).tolist()
    answers, _ = solve(server, {"shape": [7000, 10], "logits": logits[:9]}, {"logits": logits[9:]})
    plan = np.exp(np.concatenate([answer["log_plan"] for answer in answers])).reshape(7000, 10)
    assert len(answers) == 2
    assert np.abs(plan.sum(0) - 0.1).sum() <= 1e-4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": [1, 2], "logits": ["NaN", 0]}, "hold a NaN"),
        ({"k": 5}, "k must be from 1"),
        ({"shape": [17, 4]}, "ended after 64 of its 68 logits"),
        ({"shape": [15, 4]}, "more logits than the shape has"),
        ({"shape": [1 << 20, 1 << 10]}, "--max-logits"),
        ({"shape": [-1, 4]}, "negative extent"),
        ({"job": "nobody"}, "no job"),
    ],
)
def test_a_bad_matrix_is_refused_with_the_cause(server, change, cause):
    answers, error = solve(server, MATRIX | change)
    assert answers == []
    assert cause in error


def test_endless_problems_hold_up_neither_training_nor_the_shutdown(cluster, server):
    endless = {"shape": [3, 2], "logits": [0, "-Infinity"] * 2 + [0, 0], "max_sweeps": 2**31 - 1}
    command = command_for(server)
    command[3] = json.dumps(endless)
    calls = [cluster.spawn(command) for _ in range(4)]
    wait_until(lambda: server.metric("gradwire_buffered_bytes") == 4 * (32 * 6 + 64 * 3))
    assert cluster.worker(server, rounds=20).summary()["rounds"] == 20
    assert all(call.running for call in calls)
    server.stop()

"""The page at /, and what workers report to it."""

import json
import re
import signal
import time

import pytest
import torch

import gradwire
from tests.python.models import Vector, together
from tests.support.cluster import wait_until
from tests.support.link import Link


def test_the_page_shows_rounds_who_is_awaited_and_plots(cluster, server, tmp_path):
    assert "No jobs yet" in server.page("/")
    alive = tmp_path / "alive"
    workers = cluster.workers(server, 2, rounds=10**6, env={"GRADWIRE_ALIVE_FILE": str(alive)})
    wait_until(lambda: len(re.findall(r"points='(?:[\d.,]+ ){2,}'", server.page("/"))) == 3)
    workers[1].kill()
    wait_until(lambda: "awaiting rank 1 (left)" in server.page("/"))
    page = server.page("/")
    assert re.findall(r"<li class='([\w ]+)'", page) == ["live", "absent awaited"]
    assert 900 < float(re.search(r"as float32: ([\d.]+)×", page)[1]) < 1200
    assert not re.search(r"src=|https?:|url\(|@import", page)
    assert len(page) < 20_000
    wait_until(lambda: server.metric("gradwire_lost_workers") == 1)
    assert server.metric("gradwire_awaited_workers") == 1

    alive.unlink()
    wait_until(alive.exists)
    workers[0].signal(signal.SIGTERM)
    workers[0].fails_with("stopped by a signal")
    wait_until(lambda: server.metric("gradwire_live_workers") == 0)
    assert server.metric("gradwire_lost_workers") == 1


def test_the_reported_times_and_steps_equal_the_workers_own(cluster, server):
    summaries = [worker.summary() for worker in cluster.workers(server, 2, rounds=100)]
    assert server.metric("gradwire_worker_steps_total") == 200
    for phase in ("compute", "codec", "wait"):
        own = sum(summary[f"{phase}_seconds"] for summary in summaries)
        assert server.metric("gradwire_worker_seconds_total", phase=phase) == pytest.approx(
            own, 1e-4
        )
    assert server.metric("gradwire_straggler_seconds_total") > 0
    assert server.metric("gradwire_residual_norm") > 0


def test_reports_are_averaged_and_a_loss_that_is_not_a_number_breaks_nothing(server):
    for rank, loss in enumerate([1.0, 2.0]):
        with gradwire.connect(server.address, "test", rank, 3) as group:
            group.report(loss=loss, accuracy=0.25)
    wait_until(lambda: server.metric("gradwire_loss") == 1.5)
    assert server.metric("gradwire_accuracy") == 0.25
    with gradwire.connect(server.address, "test", 2, 3) as group:
        group.report(loss=float("nan"))
        wait_until(
            lambda: re.search(r"^gradwire_loss.* Nan$", server.page("/metrics"), re.M | re.I)
        )
        assert "nan," not in "".join(re.findall(r"points='.*?'", server.page("/")))


def test_a_job_named_as_a_script_is_refused_whatever_the_client(cluster, server):
    join = '{"join": {"job": "<script>alert(1)</script>", "incarnation": 1, "protocol": 3, '
    join += '"policy": {"world_size": 1, "participation": 1}}}'
    call = ["grpcurl", "-plaintext", "-d", join, server.address, "gradwire.v1.JobService/Attend"]
    refused = cluster.spawn(call)
    assert refused.wait() != 0
    assert "job name" in refused.stderr
    assert "alert" not in server.page("/") + server.page("/metrics")


@pytest.mark.parametrize("cause", ["computing", "its link"])
def test_the_slowest_site_is_named_with_the_cause_and_its_name_stays_text(server, cause):
    name = "<img src=x onerror=alert(1)> St. Mary's & Söhne"

    def site(rank, address):
        with gradwire.connect(
            address, "test", rank, 3, site_name=name if rank == 2 else None
        ) as group:
            vector = Vector(group, torch.zeros(20_000))
            for _ in range(10):
                for _ in range(20):
                    time.sleep(0.15 if rank == 2 and cause == "computing" else 0.005)
                    vector.step()
                shown = json.loads(server.jobs("show", "test").succeeds().stdout)
                page = server.page("/")
                # A heartbeat behind a transfer makes the round trip, and so the rate, seem higher.
                queued = shown["sites"][2]["round_trip_seconds"] > 0.028
                if not group.all_reduce(torch.tensor(float(queued))):
                    break
            return shown, page

    with Link(server, mbit=10, round_trip=0.02) as link:
        addresses = [server.address] * 2 + [link.address if cause == "its link" else server.address]
        shown, page = together(*(lambda r=r: site(r, addresses[r]) for r in range(3)))[0]
    assert re.fullmatch(
        rf"Rank 2 \({re.escape(name)}\) is the slowest: .* {cause}\.", shown["slowest"]
    )
    assert "<img" not in page
    assert page.count("&lt;img src=x") == 2
    assert "img" not in server.page("/metrics")
    assert sum(each["work_share"] for each in shown["sites"]) == pytest.approx(1)
    slow = shown["sites"][2]
    assert (slow["staleness_rounds"], slow["missed_pushes"]) == (0, 0)
    if cause == "its link":
        assert slow["link_bits_per_second"] < 11e6
        assert slow["round_trip_seconds"] >= 0.02

"""What docker-compose makes of our files. check_compose.py starts the containers."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.deploy.test_monitoring import start_prometheus
from tests.support.cluster import clean_environment, wait_until

ROOT = Path(__file__).parents[2]
TLS = ["-f", "docker-compose.yml", "-f", "docker-compose.tls.yml"]
PROFILES = {"replay": {"rlhf"}, "routing": {"experts", "denoise"}, "decentralised": {"gossip"}}


def services_of(*flags, **settings):
    command = ["docker-compose", *flags, "config", "--format", "json"]
    printed = subprocess.check_output(command, cwd=ROOT, env=clean_environment(**settings))
    return json.loads(printed)["services"]


@pytest.mark.parametrize("files", [[], TLS], ids=["plain", "tls"])
def test_each_profile_adds_its_tasks(files):
    usual = {"server", "worker", "prometheus", "grafana"}
    assert services_of(*files).keys() == usual
    for profile, tasks in PROFILES.items():
        assert services_of(*files, "--profile", profile).keys() == usual | tasks


def test_images_are_pinned_ports_are_on_loopback_and_nothing_is_mounted():
    version = subprocess.check_output(["gradwire-server", "--version"], text=True).strip()
    for service in services_of("--profile", "*").values():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert "build" not in service or service["image"].endswith(f":{version}")
        assert service["restart"]
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
        assert {volume["type"] for volume in service.get("volumes", [])} <= {"volume"}


def test_each_image_has_one_builder_which_always_runs():
    services = services_of("--profile", "*").values()
    builders = [service for service in services if "build" in service]
    assert sorted(b["image"] for b in builders) == sorted({s["image"] for s in services})
    for builder in builders:
        assert builder["pull_policy"] == "build"
        assert Path(builder["build"]["context"], builder["build"]["dockerfile"]).exists()
        assert re.search(r":v?\d+\.\d+", builder["build"]["args"]["BASE_IMAGE"])


def test_settings_change_the_workers_and_start_another_job():
    usual = services_of()["worker"]
    changed = services_of(
        GRADWIRE_COMPRESSOR="dgc",
        GRADWIRE_DENSITY="0.01",
        GRADWIRE_WORKERS="2",
        GRADWIRE_WORLD_SIZE="3",
    )["worker"]
    assert (usual["deploy"]["replicas"], usual["environment"]["WORLD_SIZE"]) == (4, "4")
    assert (changed["deploy"]["replicas"], changed["environment"]["WORLD_SIZE"]) == (2, "3")
    assert set(changed["command"]) - set(usual["command"]) == {
        "--job=mlp-dgc-0.01-x3",
        "--compressor=dgc",
        "--density=0.01",
    }


def test_every_workers_command_runs_under_tls_with_the_made_secrets(cluster, tmp_path, small_data):
    secrets = tmp_path / "secrets"
    cluster.spawn([ROOT / "deploy/make-secrets.sh"], {"GRADWIRE_SECRETS": str(secrets)}).succeeds()
    services = services_of(*TLS, "--profile", "*", GRADWIRE_WORKERS="1", GRADWIRE_ROUNDS="2")

    def outside(text):
        return text.replace("/run/secrets", str(secrets)).replace("$$", "$")

    flags = dict(outside(flag)[2:].split("=") for flag in services["server"]["command"])
    server = cluster.server(**flags)
    config = Path(services["prometheus"]["command"][0]).name
    assert f" {config} " in (ROOT / "deploy/prometheus/Dockerfile").read_text()
    prometheus = start_prometheus(cluster, server, config, secrets)
    workers = [
        cluster.spawn(
            map(outside, service["entrypoint"] + service["command"]),
            {name: outside(value) for name, value in service["environment"].items()}
            | {"GRADWIRE_SERVER": server.address, "GRADWIRE_FASHION_MNIST": str(small_data)},
        )
        for name, service in services.items()
        if name not in ("server", "prometheus", "grafana")
    ]
    assert len([worker.succeeds() for worker in workers]) == server.metric("gradwire_jobs") == 5
    wait_until(lambda: prometheus.is_scraping() and prometheus.query("gradwire_jobs == 5"))

    mounted = {
        name: {Path(v["source"]).name for v in service.get("volumes", []) if v["type"] == "bind"}
        for name, service in services.items()
    }
    assert {name for name in mounted if "token" in mounted[name]} == {"server"}
    assert mounted["prometheus"] == {"http.token"}
    assert mounted["worker"] == {"ca.pem", "worker.token"}
    as_worker = ["--tls-ca", secrets / "ca.pem", "--token-file", secrets / "worker.token"]
    server.jobs(*as_worker, "delete", "gossip-x1").fails_with('lacks the right "manage"')


def test_the_two_configurations_of_prometheus_differ_only_in_the_token():
    plain, guarded = (
        yaml.safe_load((ROOT / "deploy/prometheus" / name).read_text())
        for name in ("prometheus.yml", "prometheus.token.yml")
    )
    del guarded["scrape_configs"][0]["authorization"]
    assert guarded == plain


def test_making_secrets_again_adds_what_is_missing_and_keeps_the_rest(cluster, tmp_path):
    secrets = tmp_path / "secrets"

    def make(*names, folder=secrets):
        command = [ROOT / "deploy/make-secrets.sh", *names]
        return cluster.spawn(command, {"GRADWIRE_SECRETS": str(folder)})

    make().succeeds()
    for name in ("worker.token", "http.token"):
        (secrets / name).unlink()
    before = {file: file.read_bytes() for file in secrets.iterdir()}
    make().succeeds()
    assert {file: file.read_bytes() for file in before} == before
    assert len({file.read_text() for file in secrets.glob("*token")}) == 3
    assert secrets.stat().st_mode & 0o077 == 0
    make("other.example.org").fails_with("has a certificate")
    make(folder=tmp_path).fails_with("has other files")

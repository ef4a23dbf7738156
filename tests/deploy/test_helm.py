"""The rendered chart, run as real processes. check_kubernetes.py asks a real API server."""

import base64
import json
import re
import subprocess
import urllib.error
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import agreed_hash, bearer, fetch, free_address, wait_until

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/gradwire"
EVERYTHING = (
    "shards=3,tlsSecret=tls,tokenSecret=token,workers.count=2,"
    "monitoring.serviceMonitor=true,monitoring.rules=true,monitoring.dashboard=true"
)


def helm(*arguments):
    return subprocess.run(["helm", *map(str, arguments)], capture_output=True, text=True)


def rendered(*flags):
    printed = helm("template", "gw", CHART, "--namespace", "lab", *flags)
    assert printed.returncode == 0, printed.stderr
    return {found["kind"]: found for found in yaml.safe_load_all(printed.stdout) if found}


def test_the_chart_is_clean_and_holds_the_rules_and_the_dashboard():
    linted = helm("lint", "--strict", CHART, "--set", EVERYTHING)
    assert linted.returncode == 0, linted.stdout
    assert rendered("--set", "insecure=true").keys() == {"Service", "StatefulSet"}
    objects = rendered("--set", EVERYTHING)
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load(
        (ROOT / "deploy/prometheus/rules.yml").read_text()
    )
    assert (
        objects["ConfigMap"]["data"]["gradwire.json"]
        == (ROOT / "deploy/grafana/dashboards/gradwire.json").read_text()
    )
    version = subprocess.check_output(["gradwire-server", "--version"], text=True).strip()
    assert set(re.findall(r'"image": "gradwire-\w+:([^"]+)', json.dumps(objects))) == {version}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("tlsSecret=tls", "set tlsSecret and tokenSecret"),
        ("insecure=true,tokenSecret=token", "unused"),
        ("tlsSecret=tls,tokenSecret=token,workers.tokenSecret=token", "the operator's token"),
        ("insecure=true,shards=0", "shards"),
        ("insecure=true,workers.cuont=2", "cuont"),
    ],
)
def test_bad_values_are_named(values, cause):
    assert cause in helm("template", "gw", CHART, "--set", values).stderr


def test_secrets_of_the_users_own_replace_the_charts():
    objects = rendered("--set", f"{EVERYTHING},clientTokenSecret=mine,workers.tokenSecret=site")
    assert "Secret" not in objects
    (endpoint,) = objects["ServiceMonitor"]["spec"]["endpoints"]
    assert endpoint["authorization"]["credentials"] == {"name": "mine", "key": "http.token"}
    assert '"secretKeyRef": {"name": "site", "key": "token"}' in json.dumps(objects["Job"])
    assert "--worker-token-file" not in json.dumps(objects["StatefulSet"])


def test_the_rendered_commands_train(cluster, server, tmp_path, small_data):
    made = tmp_path / "made"
    cluster.spawn([ROOT / "deploy/make-secrets.sh"], {"GRADWIRE_SECRETS": str(made)}).succeeds()
    secrets = {
        "tls": {"tls.crt": "server.pem", "tls.key": "server.key", "ca.crt": "ca.pem"},
        "token": {"token": "token"},
    }
    command = ["gradwire-worker", "train", "--job=test", "--rounds=30", f"--data={small_data}"]
    command.append("--summary=/tmp/summary.json")
    objects = rendered("--set", EVERYTHING, "--set-json", f"workers.command={json.dumps(command)}")
    secrets[objects["Secret"]["metadata"]["name"]] = own = {}
    for key, value in objects["Secret"]["data"].items():
        own[key] = f"chart-{key}"
        (made / own[key]).write_bytes(base64.b64decode(value))
    addresses = {f"gw-{shard}.gw.lab.svc:7070": free_address() for shard in range(3)}

    def start(workload, name, renamed, **variables):
        """Gives the pod a folder for its mounts, and loopback ports for its addresses."""
        pod, folder = workload["spec"]["template"]["spec"], tmp_path / name
        (container,) = pod["containers"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        for mount in container["volumeMounts"]:
            place = Path(f"{folder}{mount['mountPath']}")
            place.mkdir(parents=True)
            if secret := volumes.get(mount["name"], {}).get("secret"):
                files = secrets[secret["secretName"]]
                for key in [item["key"] for item in secret.get("items", [])] or files:
                    (place / key).symlink_to(made / files[key])

        def outside(text):
            for old, new in renamed.items():
                text = text.replace(old, new)
            return re.sub(r"(^|=)(?=/secrets/|/state/|/tmp/summary)", rf"\1{folder}", text)

        for variable in container.get("env", []):
            key = variable.get("valueFrom", {}).get("secretKeyRef")
            value = (
                (made / secrets[key["name"]][key["key"]]).read_text() if key else variable["value"]
            )
            variables[variable["name"]] = outside(value)
        return container, cluster.spawn(map(outside, container["command"]), variables)

    for shard, address in enumerate(addresses.values()):
        http = free_address()
        renamed = addresses | {"0.0.0.0:7070": address, "0.0.0.0:9470": http}
        container, process = start(objects["StatefulSet"], f"gw-{shard}", renamed)
        wait_until(lambda process=process: process.stdout or not process.running)
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert fetch(f"http://{http}{container[probe]['httpGet']['path']}") == "ok\n"
        (endpoint,) = objects["ServiceMonitor"]["spec"]["endpoints"]
        scraper = endpoint["authorization"]["credentials"]
        headers = bearer(made / secrets[scraper["name"]][scraper["key"]])
        assert "gradwire_jobs" in fetch(f"http://{http}/metrics", headers=headers)
        with pytest.raises(urllib.error.HTTPError, match="401"):
            fetch(f"http://{http}/metrics")
    workers = [
        start(objects["Job"], f"worker-{index}", addresses, JOB_COMPLETION_INDEX=str(index))[1]
        for index in range(objects["Job"]["spec"]["completions"])
    ]
    digest = agreed_hash(cluster.workers(server, 2, rounds=30))
    for index, worker in enumerate(workers):
        worker.succeeds()
        summary = json.loads((tmp_path / f"worker-{index}/tmp/summary.json").read_text())
        assert (summary["rank"], summary["weights_sha256"]) == (index, digest)

    # A worker's pod, with another command.
    (container,) = objects["Job"]["spec"]["template"]["spec"]["containers"]
    container["command"] = ["gradwire-jobs", "delete", "test"]
    start(objects["Job"], "deleting", addresses)[1].fails_with('lacks the right "manage"')

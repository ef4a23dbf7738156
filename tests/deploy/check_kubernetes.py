"""./run check-kubernetes: the chart against the published schemas and a real control plane.

There is no node, so pods are admitted and never run.
"""

import json
import subprocess
from pathlib import Path

import pytest

from bench import peers
from tests.deploy.test_helm import CHART, EVERYTHING, helm
from tests.support.cluster import free_address, wait_until

TOKEN = "only-for-this-check"


def start_control_plane(cluster, folder):
    key, tokens, config = folder / "key.pem", folder / "tokens.csv", folder / "kubeconfig"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True)
    tokens.write_text(f"{TOKEN},admin,admin,system:masters\n")
    store, peer, api = (free_address() for _ in range(3))
    urls = [f"--{flag}-client-urls=http://{store}" for flag in ("listen", "advertise")]
    cluster.spawn(["etcd", f"--data-dir={folder}/etcd", *urls, f"--listen-peer-urls=http://{peer}"])
    flags = {
        "etcd-servers": f"http://{store}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": api.split(":")[1],
        "cert-dir": folder,
        "token-auth-file": tokens,
        "service-cluster-ip-range": "10.0.0.0/24",
        "service-account-issuer": "https://localhost",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    cluster.spawn(["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())])
    server = {"server": f"https://{api}", "certificate-authority": f"{folder}/apiserver.crt"}
    access = {
        "clusters": [{"name": "here", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": TOKEN}}],
        "contexts": [
            {"name": "here", "context": {"cluster": "here", "user": "admin", "namespace": "lab"}}
        ],
        "current-context": "here",
    }
    config.touch(0o600)
    config.write_text(json.dumps(access))
    ready = ["kubectl", "--kubeconfig", config, "get", "--raw", "/readyz"]
    wait_until(lambda: subprocess.run(ready, capture_output=True).returncode == 0)
    controllers = "statefulset,job,serviceaccount,garbagecollector"
    flags = ["--secure-port=0", "--leader-elect=false", f"--controllers={controllers}"]
    cluster.spawn(["kube-controller-manager", "--kubeconfig", config, *flags])
    return config


def any_fields(kind):
    """Stands in for a definition of the Prometheus Operator's."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.mark.parametrize(
    "values",
    [
        "insecure=true,workers.count=1",
        f"{EVERYTHING},monitoring.rules=false,monitoring.serviceMonitor=false",
    ],
)
def test_the_objects_fit_the_schemas(cluster, tmp_path, values):
    python = peers.python_with("kubernetes-validate")
    (path := tmp_path / "objects.yaml").write_text(
        helm("template", "gw", CHART, "--set", values).stdout
    )
    checked = cluster.spawn([Path(python).with_name("kubernetes-validate"), "--strict", path])
    assert "statefulset/gw" in checked.succeeds().stdout


def test_a_restricted_namespace_admits_every_pod_and_an_upgrade(cluster, tmp_path):
    config = start_control_plane(cluster, tmp_path)

    def kubectl(*arguments, **run):
        return subprocess.check_output(
            ["kubectl", "--kubeconfig", config, *arguments], text=True, **run
        )

    def listed(kind):
        return {
            found["metadata"]["name"]: found
            for found in json.loads(kubectl("get", kind, "-o", "json"))["items"]
        }

    def install(values):
        done = helm("upgrade", "--install", "gw", CHART, "--kubeconfig", config, "--set", values)
        assert done.returncode == 0, done.stderr
        assert "violate" not in done.stderr

    kubectl("create", "namespace", "lab")
    kubectl(
        "label",
        "namespace",
        "lab",
        *(f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")),
    )
    for kind in ("ServiceMonitor", "PrometheusRule"):
        kubectl("apply", "-f", "-", input=json.dumps(any_fields(kind)))
    kubectl("wait", "--for=condition=Established", "crd", "--all")
    install(EVERYTHING)
    wait_until(lambda: len(listed("pods")) == 5)
    assert listed("persistentvolumeclaims").keys() == {f"state-gw-{shard}" for shard in range(3)}
    pods = listed("pods")
    names = {
        f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}.lab.svc:7070"
        for pod in pods.values()
        if "subdomain" in pod["spec"]
    }
    for worker in (pod for name, pod in pods.items() if "workers" in name):
        variables = {v["name"]: v.get("value") for v in worker["spec"]["containers"][0]["env"]}
        assert "JOB_COMPLETION_INDEX" in variables
        assert variables["GRADWIRE_SERVER"].split(",") == sorted(names)
    tokens = listed("secrets")["gw-client-tokens"]["data"]
    assert len(set(tokens.values())) == 2
    install(f"{EVERYTHING},shards=4,workers.count=3")
    assert listed("secrets")["gw-client-tokens"]["data"] == tokens
    wait_until(lambda: len(listed("pods")) == 7 and len(listed("jobs")) == 1)

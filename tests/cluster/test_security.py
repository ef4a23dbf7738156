"""TLS, client certificates and the token."""

import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import Server, free_address, wait_until

PROTO = Path(__file__).parents[2] / "proto"
TOKEN = "correct-horse-battery-staple"
# A network namespace with no interface up, where listening on all addresses reaches nobody.
ISOLATED = ["unshare", "--map-root-user", "--net"]


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """The commands of docs/operations.md."""
    folder = tmp_path_factory.mktemp("pki")

    def issue(name, *extra):
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}", *extra]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    issue("ca")
    issue("stranger")
    issue("server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    issue("worker", *signed)
    issue("expired", *signed, "-not_before", "20200101000000Z", "-not_after", "20210101000000Z")
    (folder / "token").write_text(TOKEN + "\n")
    return folder


def identity(pki, name):
    return {"tls_cert": pki / f"{name}.pem", "tls_key": pki / f"{name}.key"}


def test_training_works_over_tls_with_a_token_that_is_never_shown(cluster, pki):
    server = cluster.server(**identity(pki, "server"), token_file=pki / "token")
    trusting = {"rounds": 3, "tls_ca": pki / "ca.pem"}
    cluster.worker(server, env={"GRADWIRE_TOKEN": TOKEN}, **trusting).succeeds()
    server.jobs("list", "--tls-ca", pki / "ca.pem", "--token-file", pki / "token").succeeds()
    cluster.worker(server, **trusting).fails_with("needs a token")
    for wrong in (TOKEN + "s", TOKEN[:-1]):
        worker = cluster.worker(server, env={"GRADWIRE_TOKEN": wrong}, **trusting)
        worker.fails_with("token is not the server's")
    assert server.metric("gradwire_errors_total", cause="unauthenticated") == 3
    shown = [server.page("/"), server.page("/metrics")]
    shown += [process.stdout + process.stderr for process in cluster.processes]
    assert not any(TOKEN[:-1] in text for text in shown)


def test_a_server_that_cannot_be_verified_is_refused(cluster, pki):
    server = cluster.server(**identity(pki, "server"))
    cluster.worker(server, tls_ca=pki / "stranger.pem").fails_with("certificate verify failed")
    cluster.worker(server, timeout=1).fails_with("does it require TLS?")
    misnamed = cluster.server(**identity(pki, "worker"))
    cluster.worker(misnamed, tls_ca=pki / "ca.pem").fails_with("not in peer certificate")
    assert server.metric("gradwire_jobs") == misnamed.metric("gradwire_jobs") == 0


def test_client_certificates_are_required_when_asked_for(cluster, pki):
    server = cluster.server(**identity(pki, "server"), tls_client_ca=pki / "ca.pem")
    trusting = {"rounds": 3, "tls_ca": pki / "ca.pem", "timeout": 2}
    for credentials in ({}, identity(pki, "stranger")):
        cluster.worker(server, **trusting, **credentials).fails_with("client certificate")
    assert server.metric("gradwire_jobs") == 0
    cluster.worker(server, **trusting, **identity(pki, "worker")).succeeds()


def test_both_ends_say_that_a_client_certificate_has_expired(cluster, pki):
    server = cluster.server(**identity(pki, "server"), tls_client_ca=pki / "ca.pem")
    worker = cluster.worker(server, tls_ca=pki / "ca.pem", **identity(pki, "expired"))
    worker.fails_with("this client certificate has expired")
    assert "TLS handshake failed" in server.process.stderr
    assert "certificate has expired" in server.process.stderr


def test_every_method_of_every_service_needs_the_token(cluster, tmp_path):
    server = cluster.server(env={"GRADWIRE_TOKEN": TOKEN})
    cluster.worker(server, env={"GRADWIRE_TOKEN": TOKEN}, rounds=2).succeeds()
    schema = tmp_path / "schema"

    def grpcurl(flags, *arguments):
        return cluster.spawn(["grpcurl", "-plaintext", *flags, server.address, *arguments])

    authorised = ["-H", f"authorization: Bearer {TOKEN}"]
    services = grpcurl([*authorised, "-protoset-out", schema], "list").succeeds().stdout.split()
    methods = [
        m for s in services for m in grpcurl(authorised, "list", s).succeeds().stdout.split()
    ]
    assert {"grpc.health.v1.Health.Watch", "gradwire.v1.JobService.DeleteJob"} <= set(methods)
    for method in methods:
        request = '{"job": "test"}' if method.endswith("Job") else "{}"
        call = grpcurl(["-protoset", schema, "-d", request], method)
        assert call.wait() != 0, method
        assert "Unauthenticated" in call.stderr, method
        assert call.stdout == ""
    assert server.round() == 2


def test_an_address_beyond_loopback_needs_tls_and_authentication_or_insecure(cluster, pki):
    tls, token = identity(pki, "server"), {"token_file": pki / "token"}
    everywhere = {"wrapper": ISOLATED, "listen": "0.0.0.0:0", "http": "0.0.0.0:0"}
    for options in ({}, tls, token):
        Server(cluster, **everywhere, **options).launch().fails_with("--insecure", status=2)
    for options in (tls | token, tls | {"tls_client_ca": pki / "ca.pem"}, {"insecure": True}):
        cluster.server(**everywhere, **options).stop()


def test_unusable_credentials_stop_the_server_with_the_reason(cluster, pki, tmp_path):
    (tmp_path / "empty").write_text("\n")
    good = identity(pki, "server")
    for options, cause in (
        (good | {"tls_key": pki / "worker.key"}, "does not belong to the certificate"),
        (good | {"tls_cert": pki / "token"}, "no PEM certificate"),
        (good | {"tls_key": pki / "missing"}, "No such file"),
        ({"token_file": tmp_path / "empty"}, "a token must be one line"),
    ):
        Server(cluster, **options).launch().fails_with(cause)
    Server(cluster, tls_cert=pki / "server.pem").launch().fails_with("go together", status=2)


@pytest.mark.parametrize("guard", ["token_file", "tls_client_ca"])
def test_workers_accept_neighbours_under_the_servers_rules(cluster, pki, guard):
    secret = pki / ("token" if guard == "token_file" else "ca.pem")
    server = cluster.server(**identity(pki, "server"), **{guard: secret})
    allowed = {"tls_ca": pki / "ca.pem", "token_file": pki / "token"} | identity(pki, "server")
    address = free_address()
    options = {"task": "regress", "world_size": 2, "rounds": 10**8} | allowed
    cluster.worker(server, 0, peer_address=address, **options)
    cluster.worker(server, 1, **options)
    for kind in ("neighbor", "relay"):
        wait_until(lambda k=kind: server.metric("gradwire_wire_bits_total", kind=k) > 10_000)

    def knock(*flags):
        schema = ["-import-path", PROTO, "-proto", "gradwire/v1/neighbors.proto"]
        call = ["-d", '{"link": {}}', address, "gradwire.v1.NeighborService/Deliver"]
        process = cluster.spawn(["grpcurl", "-connect-timeout", "1", *schema, *flags, *call])
        assert process.wait() != 0
        return process.stderr

    trusting = ["-cacert", pki / "ca.pem"]
    credentials = ["-cert", pki / "worker.pem", "-key", pki / "worker.key"]
    credentials += ["-H", f"authorization: Bearer {TOKEN}"]
    assert "another job or rank" in knock(*trusting, *credentials)
    assert "another job or rank" not in knock(*trusting) + knock("-plaintext")


def test_a_worker_does_not_listen_beyond_loopback_where_the_server_would_not(cluster, server):
    worker = cluster.worker(server, task="regress", peer_address="192.0.2.1:7071")
    worker.fails_with("reachable from other machines", status=2)

"""Where the state is kept, who can read it, and what works when its disk is full."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch

import gradwire
from tests.python.models import Vector, exported
from tests.support.cluster import Server, wait_until

DATA = Path(__file__).parents[1] / "data"
TOKEN = "the-operators-token"


def named_folder(server):
    return Path(re.search(r"^keeping the state in (.*)$", server.process.stdout, re.M)[1])


def store_a_model(address, job="test", **options):
    with gradwire.connect(address, job, 0, 1, **options) as group:
        return Vector(group, torch.zeros(50_000)).step(-2.0).values


def test_a_model_outlasts_a_server_that_was_given_no_folder(cluster):
    server = cluster.server(default_state=True)
    assert named_folder(server) == cluster.state_home / "gradwire" / server.address.split(":")[1]
    weights = store_a_model(server.address)
    assert cluster.server(default_state=True).metric("gradwire_jobs") == 0
    server.stop()
    assert torch.equal(exported(server.start()), weights)


def test_each_start_on_port_0_gets_a_new_folder(cluster):
    folders = set()
    for _ in range(2):
        server = cluster.server(default_state=True, listen="127.0.0.1:0")
        folders.add(named_folder(server))
        server.stop()
    assert len(folders) == 2
    assert folders == set((cluster.state_home / "gradwire").iterdir())


@pytest.mark.parametrize("state_home", ["", "relative"])
def test_the_home_stands_in_for_an_unusable_variable(cluster, tmp_path, state_home):
    env = {"XDG_STATE_HOME": state_home, "HOME": str(tmp_path)}
    server = cluster.server(default_state=True, env=env)
    assert named_folder(server).parent == tmp_path / ".local/state/gradwire"


def test_no_state_says_so_and_writes_nothing(cluster):
    server = cluster.server(env={"GRADWIRE_TOKEN": TOKEN})
    store_a_model(server.address, token=TOKEN)
    assert "keeping no state" in server.process.stdout
    assert not cluster.state_home.exists()


def test_flags_that_leave_the_folder_unclear_are_refused(cluster, tmp_path):
    Server(cluster, state_dir=tmp_path / "state", no_state=True).launch().fails_with("exclude", 2)
    Server(cluster, state_dir="", default_state=True).launch().fails_with("the path is empty", 2)


def mounted(folder, options, then="true"):
    """A wrapper under which `folder` is a small file system."""
    folder.mkdir(exist_ok=True)
    script = f'mount -t tmpfs -o {options} tmpfs "{folder}" && {then} && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]


def test_a_home_that_cannot_hold_the_state_is_named_with_the_way_out(cluster, tmp_path):
    (tmp_path / "file").touch()
    home = cluster.state_home
    for options, cause in (
        ({"env": {"XDG_STATE_HOME": str(tmp_path / "file")}}, "file/gradwire.*Not a directory"),
        ({"env": {"XDG_STATE_HOME": "", "HOME": ""}}, "neither XDG_STATE_HOME nor HOME"),
        ({"wrapper": mounted(home, "ro")}, "state-home/gradwire.*Read-only file system"),
        ({"wrapper": mounted(home, "size=4k")}, "state-home/gradwire.*the disk is full"),
    ):
        process = Server(cluster, default_state=True, **options).launch()
        process.fails_with("give another folder as --state-dir, or --no-state")
        assert re.search(cause, process.stderr)


@pytest.fixture
def loose_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def open_to_others(*paths):
    return [path.name for path in paths if path.stat().st_mode & 0o077]


@pytest.mark.usefixtures("loose_umask")
def test_what_a_server_and_a_worker_keep_is_private(cluster, tmp_path):
    (state := tmp_path / "state").mkdir()
    (state / "notes").touch()
    audit, checkpoint, backup = (tmp_path / name for name in ("audit", "checkpoint", "backup"))
    (token := tmp_path / "token").write_text(TOKEN)
    server = cluster.server(state_dir=state, audit_log=audit, token_file=token)
    admin = ["--token-file", token]
    server.jobs(*admin, "token", "add", "a", "--job", "other", "--role", "worker").succeeds()
    cluster.worker(server, rounds=2, checkpoint=checkpoint, token_file=token).succeeds()
    audit.rename(tmp_path / "audit.1")
    with gradwire.connect(server.address, "tables", 0, 1, token=TOKEN) as group:
        gradwire.ReplayBuffer(group, "table").append({"sequences": torch.ones(1, 4)})
        server.jobs(*admin, "backup", backup).succeeds()
        assert list(state.glob("*.tables.db-wal"))
        # A folder with other uses stays as its owner made it.
        assert open_to_others(state, *state.iterdir()) == ["state", "notes"]
    assert not open_to_others(audit, tmp_path / "audit.1", checkpoint, backup, *backup.iterdir())


@pytest.mark.usefixtures("loose_umask")
@pytest.mark.parametrize("stored", ["tables-1", "state-2"])
def test_what_an_older_release_left_becomes_private(cluster, tmp_path, stored):
    state = shutil.copytree(DATA / stored, tmp_path / "state")
    logs = [state / "audit.log.1", tmp_path / "audit"]
    for path in logs:
        path.touch()
    for path in (state, *state.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    cluster.server(state_dir=state, audit_log=logs[1])
    assert not open_to_others(state, *state.rglob("*"), *logs)


class SmallDisk:
    """A file system of its own, which outlasts the servers that use it."""

    def __init__(self, cluster):
        self.folder = cluster.folder / "disk"
        holder = cluster.spawn([*mounted(self.folder, "size=8m", "echo"), "sleep", "600"])
        wait_until(lambda: holder.stdout or not holder.running)
        pid = holder.popen.pid
        self.enter = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]
        self.seen = Path(f"/proc/{pid}/root{self.folder}")

    def fill(self):
        with (
            (self.seen / "ballast").open("ab", buffering=0) as ballast,
            pytest.raises(OSError, match="No space"),
        ):
            ballast.writelines([bytes(1 << 20)] * 10)


@pytest.mark.parametrize("crash", [False, True])
def test_deleting_and_revoking_work_on_a_full_disk_and_last(cluster, tmp_path, crash):
    disk, token = SmallDisk(cluster), tmp_path / "token"
    token.write_text(TOKEN)
    server = cluster.server(wrapper=disk.enter, state_dir=disk.folder / "state", token_file=token)

    def jobs(*command, at=server):
        return at.jobs("--token-file", token, *command)

    def listed(at=server):
        tables = (
            jobs(*command, at=at).succeeds().stdout for command in (["list"], ["token", "list"])
        )
        return [[row.split()[0] for row in table.splitlines()[1:]] for table in tables]

    def restart():
        server.process.kill() if crash else server.stop()
        disk.fill()
        server.start()

    for name in "abc":
        jobs("token", "add", name, "--job", name, "--role", "worker").succeeds()
        store_a_model(server.address, name, token=TOKEN)
    restart()
    for name in "ab":
        disk.fill()
        jobs("token", "revoke", name).succeeds()
        disk.fill()
        jobs("delete", name).succeeds()
    disk.fill()
    jobs("token", "add", "d", "--job", "d", "--role", "worker").fails_with("No space")
    assert len(list(disk.seen.glob("state/*.exchanges.db"))) == 1
    jobs("backup", tmp_path / "backup").succeeds()
    assert listed(cluster.server(state_dir=tmp_path / "backup", token_file=token)) == [["c"], ["c"]]

    # Nor does a start need room for the token of the pages.
    (disk.seen / "state/http.token").unlink()
    restart()
    assert listed() == [["c"], ["c"]]
    assert server.metric("gradwire_jobs") == 1

    (disk.seen / "ballast").unlink()
    jobs("token", "add", "a", "--job", "a", "--role", "worker").succeeds()
    store_a_model(server.address, "a", token=TOKEN)
    assert not [*disk.seen.glob("state/deleted-*"), *disk.seen.glob("state/revoked-*")]
    restart()
    assert listed() == [["a", "c"], ["a", "c"]]


def test_a_shard_with_a_full_disk_shuts_out_a_revoked_site(cluster, tmp_path):
    disk, token = SmallDisk(cluster), tmp_path / "token"
    token.write_text(TOKEN)
    leader = cluster.server(token_file=token)
    shard = cluster.server(wrapper=disk.enter, state_dir=disk.folder / "state", token_file=token)
    both = f"{leader.address},{shard.address}"
    admin = ["gradwire-jobs", "--server", both, "--token-file", token, "token"]
    added = cluster.spawn([*admin, "add", "a", "--job", "test", "--role", "worker"])
    gradwire.connect(both, "test", 0, 1, token=added.succeeds().stdout).close()
    assert "worker" in shard.jobs(*admin[3:], "list").succeeds().stdout
    disk.fill()
    cluster.spawn([*admin, "revoke", "a"]).wait()
    shard.process.kill()
    assert "worker" not in shard.start().jobs(*admin[3:], "list").succeeds().stdout

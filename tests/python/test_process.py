"""gradwire inside the user's Python process."""

import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

import gradwire
from tests.support.cluster import free_address, torchrun, wait_until

ROOT = Path(__file__).parents[2]
KINDS_OF_WORK = ("round", "replay", "routing", "neighbor")


def run_python(cluster, server, code):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return cluster.spawn(command, {"GRADWIRE_SERVER": server.address})


def test_the_extension_exports_only_its_init_symbol_and_does_not_link_libtorch():
    def output(*command):
        return subprocess.check_output([*command, gradwire._native.__file__], text=True)

    assert output("nm", "--dynamic", "--defined-only", "-j").split() == ["PyInit__native"]
    assert not re.search(r"NEEDED.*(torch|c10)", output("readelf", "--dynamic"))


def test_a_contiguous_tensor_reaches_the_extension_without_a_copy():
    for dtype in (torch.float32, torch.bfloat16):
        parameter = torch.nn.Parameter(torch.ones(3, 2, dtype=dtype))
        assert gradwire._tensors.on_host("p", parameter).data_ptr() == parameter.data_ptr()


@pytest.mark.parametrize("imports", ["gradwire, ssl, torch", "ssl, torch, gradwire"])
def test_any_import_order_works_and_an_open_group_lets_the_process_exit(cluster, server, imports):
    code = f"""
        import {imports}
        group = gradwire.connect(job="test", rank=0, world_size=1)
        print(group.all_reduce(torch.tensor(2.0)).item())
    """
    process = run_python(cluster, server, code).succeeds()
    assert (process.stdout, process.stderr) == ("2.0\n", "")


def test_an_unreachable_server_raises_within_the_timeout_and_names_the_address():
    address = free_address()
    with pytest.raises(gradwire.Timeout, match=f"after 0.3 s.*{address}"):
        gradwire.connect(address, "test", 0, 1, timeout=0.3)


def test_forked_data_loaders_cannot_use_the_group_and_do_not_disturb_it(cluster, server):
    code = """
        import gradwire, torch
        group = gradwire.connect(job="test", rank=0, world_size=1)
        group.all_reduce(torch.ones(1))

        def use_in_child(batch):
            refusals = 0
            for call in (lambda: group.all_reduce(torch.ones(1)),
                         lambda: gradwire.connect(job="child", rank=0, world_size=1)):
                try:
                    call()
                except gradwire.Error as error:
                    refusals += "forked" in str(error)
            group.close()
            return torch.tensor(float(refusals))

        loader = torch.utils.data.DataLoader(
            range(3), num_workers=2, collate_fn=use_in_child, multiprocessing_context="fork")
        print([group.all_reduce(batch).item() for _ in range(2) for batch in loader])
        print(group.stats()["reconnects"])
    """
    assert run_python(cluster, server, code).succeeds().stdout == f"{[2.0] * 6}\n0\n"


def test_ctrl_c_during_a_wait_raises_keyboard_interrupt_within_a_second(cluster, server):
    code = """
        import gradwire, signal, time, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        group = gradwire.connect(job="test", rank=0, world_size=2)
        try:
            group.all_reduce(torch.ones(1))
        except KeyboardInterrupt:
            print(time.monotonic())
    """
    process = run_python(cluster, server, code)
    wait_until(lambda: server.metric("gradwire_codec_duration_seconds_count") == 1)
    pressed = time.monotonic()
    process.signal(signal.SIGINT)
    assert float(process.succeeds().stdout) - pressed < 1


def test_saving_from_a_signal_handler_during_a_round_is_an_error_and_no_hang(cluster, server):
    code = """
        import gradwire, signal, torch
        group = gradwire.connect(job="test", rank=0, world_size=2)
        model = torch.nn.Linear(2, 2)
        sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = gradwire.DistributedOptimizer(sgd, model, group, gradwire.Dense())
        signal.signal(signal.SIGTERM, lambda *_: optimizer.state_dict())
        model(torch.ones(2)).sum().backward()
        try:
            optimizer.step()
        except gradwire.Error as error:
            print(error, list(optimizer.state_dict()))
    """
    process = run_python(cluster, server, code)
    wait_until(lambda: server.metric("gradwire_codec_duration_seconds_count") == 1)
    process.signal(signal.SIGTERM)
    assert re.search("signal handler.*gradwire", process.succeeds(60).stdout)


def test_a_cpp_worker_and_a_python_worker_end_with_the_same_weights(
    cluster, server, small_arrays, tmp_path
):
    worker = cluster.worker(server, 0, 2, rounds=100, save=tmp_path / "weights")
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    net = torch.nn.Sequential(linear(784, 256), relu(), linear(256, 128), relu(), linear(128, 10))
    images = torch.from_numpy(small_arrays["train-images"]).flatten(1).float()
    images = (images - images.mean()) / images.std()
    labels = torch.from_numpy(small_arrays["train-labels"]).long()
    with gradwire.connect(server.address, "test", 1, 2) as group:
        sgd = torch.optim.SGD(net.parameters(), lr=0.1)
        optimizer = gradwire.DistributedOptimizer(sgd, net, group, gradwire.STC(0.0025))
        for step in range(100):
            optimizer.zero_grad()
            rows = slice(20 * step, 20 * step + 20)
            torch.nn.functional.cross_entropy(net(images[rows]), labels[rows]).backward()
            optimizer.step()
    assert worker.summary()["test_accuracy"] > 0.6
    saved = safetensors.torch.load_file(tmp_path / "weights")
    theirs = [saved[f"fc{layer}.{part}"] for layer in (1, 2, 3) for part in ("weight", "bias")]
    torch.testing.assert_close(list(net.parameters()), theirs, rtol=0, atol=0)


def test_the_python_examples_in_the_docs_run(server, tmp_path):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    # The blocks marked "py" need another library, and are taken from what check-frameworks runs.
    examples = [
        textwrap.dedent(code)
        for page in pages
        for code in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    ]
    assert len(examples) >= 5
    # Each example gets what its text takes as given: a model, its batches and a loss.
    script = tmp_path / "examples.py"
    script.write_text(
        textwrap.dedent(f"""
            import os, torch
            from unittest import mock
            os.chdir({str(tmp_path)!r})
            torch.distributed.init_process_group("gloo")
            for code in {examples!r}:
                model = torch.nn.Linear(4, 2)
                batches = [(torch.randn(8, 4), torch.randn(8, 2)) for _ in range(4)]
                given = dict(model=model, batches=batches, loss_fn=torch.nn.MSELoss(), torch=torch)
                # Both processes are one site, where an example has sites.
                one_site = dict(GRADWIRE_RANK="0", GRADWIRE_WORLD_SIZE="1")
                with mock.patch.dict(os.environ, one_site if "site=" in code else {{}}):
                    exec(code, given)
                # A publisher that began after the other had left would be taken for a restart.
                torch.distributed.barrier()
                if "group" in given and given["group"] is not None:
                    sent = given["group"].stats()
                    assert any(sent[f"{{kind}}_bits_up"] for kind in {KINDS_OF_WORK!r})
                    given["group"].close()
            torch.distributed.destroy_process_group()
        """)
    )
    torchrun(server, 2, script).succeeds()

"""Some of the clients of paper.py, each a thread with its own rank, model and connections."""

import json
import os
import sys
import threading
import traceback

import torch

import gradwire
from tests.support.datasets import fashion_mnist

CLIENTS, SAMPLED, BATCH = 100, 10, 20
TARGET, MOST_ROUNDS, ROUNDS_BETWEEN_TESTS = 0.89, 20_000, 250
# The compressor and its learning rate. Signs move every weight by the rate, so theirs is small.
METHODS = {
    "none": (gradwire.Dense(), 0.1),
    "stc": (gradwire.STC(1 / 400), 0.1),
    "signsgd": (gradwire.SignSGD(), 0.0002),
}


class RowLstm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(32, 128, num_layers=2, batch_first=True)
        self.output = torch.nn.Linear(128, 10)

    def forward(self, images):
        return self.output(self.lstm(images)[0][:, -1])


def load():
    arrays = {name: torch.from_numpy(array) for name, array in fashion_mnist().items()}
    mean, deviation = arrays["train-images"].float().mean(), arrays["train-images"].float().std()

    def prepared(part):
        images = (arrays[f"{part}-images"].float()[:, None] - mean) / deviation
        resized = torch.nn.functional.interpolate(images, size=32, mode="bilinear")
        return resized[:, 0], arrays[f"{part}-labels"].long()

    return prepared("train"), prepared("test")


class Tester:
    """Tests the weights of whichever client first passes the next mark."""

    def __init__(self, images, labels):
        self.batches = list(zip(images.split(250), labels.split(250), strict=True))
        self.lock = threading.Lock()
        self.mark, self.best = ROUNDS_BETWEEN_TESTS, 0.0

    @torch.no_grad()
    def offer(self, model, round_number):
        if round_number < self.mark or not self.lock.acquire(blocking=False):
            return
        right = sum((model(x).argmax(1) == y).sum().item() for x, y in self.batches)
        accuracy = right / sum(len(y) for _, y in self.batches)
        self.best = max(self.best, accuracy)
        self.mark += ROUNDS_BETWEEN_TESTS
        report = {"round": round_number, "accuracy": accuracy, "best": self.best}
        final = self.best >= TARGET or round_number >= MOST_ROUNDS
        print(json.dumps(report | ({"final": True} if final else {})), flush=True)
        if not final:
            self.lock.release()


def client(address, method, momentum, rank, model, data, tester):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    compressor, rate = METHODS[method]
    images, labels = (tensor[rank::CLIENTS] for tensor in data)
    group = gradwire.connect(address, "paper", rank, CLIENTS, 7200, participation=SAMPLED / CLIENTS)
    sgd = torch.optim.SGD(model.parameters(), lr=rate, momentum=momentum)
    optimizer = gradwire.DistributedOptimizer(sgd, model, group, compressor)
    generator = torch.Generator().manual_seed(rank)
    while True:
        for rows in torch.randperm(len(labels), generator=generator).split(BATCH):
            optimizer.await_turn(2 * MOST_ROUNDS)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            if tester:
                tester.offer(model, optimizer.round)


def end_the_process(failure):
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main(address, method, momentum, process, processes):
    threading.excepthook = end_the_process
    torch.set_num_threads(1)
    train, test = load()
    tester = Tester(*test) if process == "0" else None
    for rank in range(int(process), CLIENTS, int(processes)):
        torch.manual_seed(0)
        arguments = address, method, float(momentum), rank, RowLstm(), train, tester
        threading.Thread(target=client, args=arguments).start()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Flower's FedAvg for link.py: `server ROUNDS`, or `RANK LOCAL_STEPS`."""

import json
import sys
import time

import flwr

from bench.network import SERVER, interface_bytes

ADDRESS = f"{SERVER}:8080"


def run_client(rank, local_steps):
    import torch

    from bench.link_model import Trainer, load

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    trainer = Trainer(rank, load(rank)[0], 0.01, 0.9, 10**6)
    marks = []

    class Client(flwr.client.NumPyClient):
        def get_parameters(self, config):
            return [parameter.detach().numpy() for parameter in trainer.model.parameters()]

        def fit(self, parameters, config):
            marks.append((time.perf_counter(), *interface_bytes()))
            for own, given in zip(trainer.model.parameters(), parameters, strict=True):
                own.detach().copy_(torch.from_numpy(given))
            for _ in range(local_steps):
                trainer.step()
            return self.get_parameters(config), 1, {}

    flwr.client.start_client(server_address=ADDRESS, client=Client().to_client(), insecure=True)
    steps = local_steps * (len(marks) - 1)
    print(
        json.dumps(
            [(last - first) / steps for first, last in zip(marks[0], marks[-1], strict=True)]
        )
    )


if __name__ == "__main__":
    if sys.argv[1] == "server":
        flwr.server.start_server(
            server_address=ADDRESS,
            config=flwr.server.ServerConfig(int(sys.argv[2])),
            strategy=flwr.server.strategy.FedAvg(fraction_evaluate=0),
        )
    else:
        run_client(*map(int, sys.argv[1:]))

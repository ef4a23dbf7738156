"""Two sites train a tiny GPT-2 through Trainer with an installed gradwire."""

import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(sys.executable).parent
TOKENS = 12


def site(address, rank):
    import torch
    import transformers

    import gradwire

    assert Path(gradwire.__file__).is_relative_to(sys.prefix)
    torch.set_num_threads(1)
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=2 * TOKENS, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    # Each site has one of the two texts, and they have no token in common.
    texts = torch.arange(2 * TOKENS).view(2, TOKENS)
    own = [{"input_ids": texts[rank], "labels": texts[rank]}] * 64
    group = gradwire.connect(address, "trainer", rank, 2)
    adamw = torch.optim.AdamW(model.parameters(), 0.01)
    # With a ratio, the result does not depend on which site starts first.
    optimizer = gradwire.DistributedOptimizer(adamw, model, group, recipe=gradwire.Auto(ratio=4))
    arguments = transformers.TrainingArguments(
        f"site-{rank}", max_steps=150, save_steps=100, report_to=[], disable_tqdm=True, use_cpu=True
    )
    transformers.Trainer(model, arguments, train_dataset=own, optimizers=(optimizer, None)).train()
    optimizer.finish()
    predicted = model.eval()(texts).logits.argmax(-1)
    assert torch.equal(predicted[:, :-1], texts[:, 1:]), "it has not learnt both texts"
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    assert torch.equal(group.all_reduce(weights), weights), "the sites differ"
    print(f"site {rank} has trained through Trainer")


def main():
    anywhere = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--state-dir", "state"]
    server = subprocess.Popen([PROGRAMS / "gradwire-server", *anywhere], stdout=subprocess.PIPE)
    try:
        address = server.stdout.readline().split()[2].decode().rstrip(",")
        sites = [subprocess.Popen([sys.executable, __file__, address, rank]) for rank in "01"]
        assert [process.wait() for process in sites] == [0, 0]
    finally:
        server.terminate()
    assert server.wait() == 0


if __name__ == "__main__":
    if len(sys.argv) > 1:
        site(sys.argv[1], int(sys.argv[2]))
    else:
        main()

"""`./run check-frameworks`: the examples, against the libraries that they are for."""

import sys
from pydoc_data.topics import topics

import lightning
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close

import gradwire
from tests.support.cluster import site_program


@pytest.mark.parametrize(
    ("example", "saved"),
    [
        ("lora_trainer", "adapter/adapter_model.safetensors"),
        ("accelerate_loop", "model.safetensors"),
        ("lightning_module", "model.safetensors"),
    ],
)
def test_two_sites_agree_and_resume_exactly_from_within_a_round(server, tmp_path, example, saved):
    (book := tmp_path / "book.txt").write_text("\n".join(topics.values())[:50_000])
    text = [] if example == "lora_trainer" else [book]
    flags = ["--steps=12", "--save-steps=7", "--ratio=400", "--job=test"]

    def run():
        folders = [tmp_path / f"site-{rank}" for rank in range(2)]
        sites = [
            site_program(
                server, rank, 2, sys.executable, f"examples.{example}", *text, folder, *flags
            )
            for rank, folder in enumerate(folders)
        ]
        for site in sites:
            site.succeeds(900)
        weights = [safetensors.torch.load_file(folder / saved) for folder in folders]
        weights = [{name: tensor.clone() for name, tensor in own.items()} for own in weights]
        for folder in folders:
            (folder / saved).unlink()
        assert_close(*weights, rtol=0, atol=0)
        return weights[0]

    whole = run()
    # Trainer also saves after its last step.
    for last in tmp_path.glob("site-*/checkpoint-12"):
        last.rename(last.with_name("finished"))
    rounds = server.metric("gradwire_rounds_total")
    assert_close(run(), whole, rtol=0, atol=0)
    assert server.metric("gradwire_rounds_total") == rounds, "the second run repeats rounds"
    if example == "lora_trainer":
        server.jobs("export", "test", tmp_path / "export").succeeds()
        assert_close(safetensors.torch.load_file(tmp_path / "export"), whole, rtol=0, atol=0)


@pytest.mark.parametrize("adapter", [False, True])
def test_an_export_loads_with_from_pretrained(server, tmp_path, adapter):
    def make():
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(config).eval()

    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, tokens = make(), torch.arange(12)[None]
    if adapter:
        lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, modules_to_save=["ln_f"])
        model = peft.get_peft_model(model, lora).eval()
        model.peft_config["default"].save_pretrained(tmp_path)
    else:
        config.save_pretrained(tmp_path)
    sgd = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)
    with gradwire.connect(server.address, "test", 0, 1) as group:
        optimizer = gradwire.DistributedOptimizer(
            sgd, model, group, gradwire.Dense(), frozen="local"
        )
        for _ in range(3):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
    file = tmp_path / ("adapter_model.safetensors" if adapter else "model.safetensors")
    server.jobs("export", "test", file).succeeds()
    if adapter:
        loaded = peft.PeftModel.from_pretrained(make(), tmp_path)
    else:
        loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert_close(loaded(tokens).logits, model(tokens).logits)
    assert not torch.allclose(loaded(tokens).logits, make()(tokens).logits)


def test_lightning_clips_gradients_under_a_grad_scaler(server):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            return -self.weight.sum() * (torch.inf if batch == 1 else 100)

        def configure_optimizers(self):
            sgd = torch.optim.SGD(self.parameters(), 1)
            return gradwire.DistributedOptimizer(sgd, self, group, gradwire.Dense())

    precision = lightning.pytorch.plugins.MixedPrecision(
        "16-mixed", "cpu", torch.amp.GradScaler("cpu")
    )
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    with gradwire.connect(server.address, "test", 0, 1) as group:
        trainer = lightning.Trainer(
            max_epochs=1, gradient_clip_val=0.5, plugins=[precision], **options
        )
        trainer.fit(module := Module(), range(4))
        assert group.stats()["skipped_rounds"] == 1
    assert module.weight.item() == pytest.approx(1.5)

"""Real updates for the benchmark of context coding. They are kept under build/.

Each kind is a list of rounds, and a round a list of tensors. The coder's constants were chosen on
the kinds in TUNED. Those in HELD_ASIDE were first coded when the constants were fixed.
"""

import functools
from pydoc_data.topics import topics

import torch
from torch.nn import Conv2d, Flatten, Linear, MaxPool2d, ReLU, Sequential
from torch.nn.functional import cross_entropy

import gradwire
from bench import tasks
from bench.peers import python_with
from bench.report import BUILD


def kept(make):
    @functools.wraps(make)
    def load(*arguments):
        path = BUILD / "updates" / ("-".join(map(str, [make.__name__, *arguments])) + ".pt")
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            torch.manual_seed(0)
            torch.save(make(*arguments), path)
        return torch.load(path)

    return load


@kept
def fine_tuning(name, rate):
    """The change that 12 steps of AdamW on the Python language reference make, by tensor name."""
    python_with("transformers")
    import transformers

    text = " ".join(" ".join(topics.values()).split())
    tokens = transformers.AutoTokenizer.from_pretrained(name.replace("+", "/"))(text, verbose=False)
    rows = torch.tensor(tokens["input_ids"][: 1000 * 64]).view(-1, 64)
    batches = rows[torch.randperm(len(rows))[: 12 * 4]].view(12, 4, 64)
    model = transformers.AutoModelForCausalLM.from_pretrained(name.replace("+", "/")).float().eval()
    start = {key: value.detach().clone() for key, value in model.named_parameters()}
    adamw = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for batch in batches:
        adamw.zero_grad()
        model(batch, labels=batch).loss.backward()
        adamw.step()
    return {key: value.detach() - start[key] for key, value in model.named_parameters()}


def language_model(name, rate, part):
    """`part` is in the names of the tensors that are taken."""
    update = fine_tuning(name.replace("/", "+"), rate)
    return [[value for key, value in update.items() if part in key]]


def wide_layer():
    """One gradient of a layer of 1,500 by 800, on 64 images."""
    torch.manual_seed(0)
    images, labels = tasks.clothes()[0]
    net = Sequential(Linear(784, 800), ReLU(), Linear(800, 1500), ReLU(), Linear(1500, 10))
    loss = cross_entropy(net(images[:64]), labels[:64])
    return [torch.autograd.grad(loss, net[2].weight)]


def pushes(model, optimizer, backward, compressor, rounds, steps=1):
    """Every 20th push of one worker that trains with error feedback."""
    parameters = list(model.parameters())
    feedback = [gradwire.ErrorFeedback(compressor, like=each) for each in parameters]
    sample = []
    for number in range(1, rounds + 1):
        start = [each.detach().clone() for each in parameters]
        for _ in range(steps):
            optimizer.zero_grad()
            backward()
            optimizer.step()
        with torch.no_grad():
            changes = zip(feedback, parameters, start, strict=True)
            push = [gradwire.decode(own.encode(new - old)) for own, new, old in changes]
            for parameter, old, change in zip(parameters, start, push, strict=True):
                parameter.copy_(old + change)
        if number % 20 == 0:
            sample.append(push)
    return sample


def on_clothes(model, rate, density, rounds, shape):
    images, labels = tasks.clothes()[0]

    def backward():
        rows = torch.randint(len(labels), (32,))
        cross_entropy(model(images[rows].view(shape)), labels[rows]).backward()

    sgd = torch.optim.SGD(model.parameters(), rate)
    return pushes(model, sgd, backward, gradwire.STC(density), rounds)


@kept
def mlp():
    return on_clothes(tasks.CLOTHES.model(), 0.1, 0.0025, 1000, (-1, 784))


@kept
def convolutions():
    layers = [Conv2d(1, 32, 3), ReLU(), MaxPool2d(2), Conv2d(32, 64, 3), ReLU(), MaxPool2d(2)]
    net = Sequential(*layers, Conv2d(64, 128, 3), ReLU(), Flatten(), Linear(128 * 9, 10))
    return on_clothes(net, 0.03, 0.01, 300, (-1, 1, 28, 28))


@kept
def small_transformer():
    trainer = tasks.Trainer(tasks.HELD_ASIDE, seed=0, rate=0.004, ranks=range(1))
    compressor = gradwire.STC(0.02)
    return pushes(trainer.model, trainer.optimizer, trainer.backward, compressor, 100, steps=4)


@kept
def resnet_gradient():
    """Of the pretrained ResNet-50's convolutions, on 16 images."""
    python_with("transformers")
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images, labels = tasks.clothes()[0]
    pixels = torch.nn.functional.interpolate(images[:16].view(-1, 1, 28, 28), 112)
    model.train()(pixels.expand(-1, 3, -1, -1), labels=labels[:16]).loss.backward()
    return [[each.grad for each in model.parameters() if each.dim() == 4]]


def noise():
    return [[torch.randn(1500, 800, generator=torch.Generator().manual_seed(0))]]


def distilgpt2(rate, part=".h."):
    return lambda: language_model("distilbert/distilgpt2", rate, part)


def smollm2():
    return language_model("HuggingFaceTB/SmolLM2-135M-Instruct", 2e-5, ".layers.")


STC = gradwire.STC
TUNED = {
    "distilgpt2's blocks, rate 3e-6, 0.01": (distilgpt2(3e-6), STC(0.01)),
    "distilgpt2's blocks, rate 3e-6, 0.03": (distilgpt2(3e-6), STC(0.03)),
    "the same with 2-bit values": (distilgpt2(3e-6), gradwire.DGC(0.03, value_bits=2)),
    "distilgpt2's blocks, rate 1e-4, 0.01": (distilgpt2(1e-4), STC(0.01)),
    "its embeddings, 0.01": (distilgpt2(1e-4, ".wte."), STC(0.01)),
    "a wide layer's gradient, 0.01": (wide_layer, STC(0.01)),
    "all its signs": (wide_layer, gradwire.SignSGD()),
    "`mlp` in training, 0.0025": (mlp, STC(0.0025)),
    "a convolutional network in training, 0.01": (convolutions, STC(0.01)),
    "Gaussian noise, 0.01": (noise, STC(0.01)),
}
HELD_ASIDE = {
    "SmolLM2's blocks, rate 2e-5, 0.01": (smollm2, STC(0.01)),
    "ResNet-50's gradient, 0.01": (resnet_gradient, STC(0.01)),
    "a small transformer in training, 0.02": (small_transformer, STC(0.02)),
}

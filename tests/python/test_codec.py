import json
from pathlib import Path

import pytest
import torch

import gradwire
from gradwire import DGC, STC, Dense, SignSGD
from tests.python.models import noise

DATA = Path(__file__).parents[1] / "data"
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
COMPRESSORS = [
    Dense(),
    DGC(0.1),
    DGC(0.1, value_bits=16),
    DGC(0.1, value_bits=2),
    STC(0.1),
    SignSGD(),
]


def round_trip(tensor, compressor):
    return gradwire.decode(gradwire.encode(tensor, compressor))


def test_the_reference_values_are_matched():
    for case in json.loads((DATA / "compression.json").read_text()):
        tensor, density, bits = torch.tensor(case["input"]), case["density"], case["nominal_bits"]
        named = {"none": Dense(), "dgc": DGC(density), "stc": STC(density), "signsgd": SignSGD()}
        for name, compressor in named.items():
            assert gradwire.nominal_bits(round_trip(tensor, compressor), compressor) == bits[name]
        ternary = round_trip(tensor, STC(density))
        assert ternary.nonzero().flatten().tolist() == case["kept"]
        assert ternary.abs().max() == pytest.approx(case["stc_magnitude"])
        estimate = gradwire.nominal_bits(ternary, STC(density), estimate=True)
        assert estimate == pytest.approx(bits["stc_estimate"])


@pytest.mark.parametrize("dtype", DTYPES)
def test_shape_dtype_and_logical_order_survive_any_strides(dtype):
    base = noise(0, 4, 5, 6).double().div(3).to(dtype)
    for tensor in (
        base,
        base.permute(2, 0, 1),
        base[::2, 1:],
        base[0, 0].expand(3, 6),
        base[0, 0, 0],
    ):
        torch.testing.assert_close(round_trip(tensor, Dense()), tensor, rtol=0, atol=0)
        for compressor in COMPRESSORS:
            assert gradwire.encode(tensor, compressor) == gradwire.encode(
                tensor.contiguous(), compressor
            )
            assert round_trip(tensor, compressor).dtype == dtype


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_empty_zero_and_equal_tensors_give_no_nan_and_at_most_k_entries(compressor):
    assert round_trip(torch.empty(0, 3), compressor).shape == (0, 3)
    assert round_trip(torch.zeros(50), compressor).tolist() == [0] * 50
    kept = round(50 * getattr(compressor, "density", 1))
    assert round_trip(torch.ones(50), compressor).tolist() == [1] * kept + [0] * (50 - kept)


@pytest.mark.parametrize("compressor", COMPRESSORS[:-1])
def test_sent_plus_residual_is_the_total(compressor):
    feedback = gradwire.ErrorFeedback(compressor, like=torch.empty(20, 30))
    updates = [noise(step, 20, 30) for step in range(10)]
    sent = sum(gradwire.decode(feedback.encode(update)) for update in updates)
    torch.testing.assert_close(sent + feedback.residual, sum(updates))


def test_the_residual_of_half_precision_values_is_held_in_float32():
    update = torch.tensor([65504, 60000], dtype=torch.float16)
    feedback = gradwire.ErrorFeedback(DGC(0.5), like=update)
    first = gradwire.decode(feedback.encode(update))
    assert first.tolist() == [65504, 0]
    # 120,000 is beyond float16, so the largest that fits is sent and the rest stays behind.
    second = gradwire.decode(feedback.encode(update))
    assert second.tolist() == [0, 65504]
    assert feedback.residual.tolist() == [65504, 120000 - 65504]


def test_a_refused_update_leaves_the_residual_alone():
    feedback = gradwire.ErrorFeedback(STC(0.5), like=torch.empty(2))
    feedback.encode(torch.tensor([1.0, 2.0]))
    for bad, cause in ((torch.tensor([1, torch.inf]), "not finite"), (torch.ones(3), "update has")):
        with pytest.raises(ValueError, match=cause):
            feedback.encode(bad)
    assert feedback.residual.tolist() == [1, 0]


def test_a_stored_tensor_opens_and_damage_is_an_error():
    stored = (DATA / "tensor-1.bin").read_bytes()
    assert gradwire.decode(bytearray(stored)).tolist() == [[0, -4, 0], [0, 0, 4]]
    for damaged in (b"", stored[:-1], stored[:9] + b"\xff" + stored[10:]):
        with pytest.raises(gradwire.DataError):
            gradwire.decode(damaged)


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda: STC(0), "density"),
        (lambda: STC("0.1"), "density"),
        (lambda: DGC(0.1, value_bits=8), "value_bits"),
        (lambda: DGC(0.1, warmup_rounds=1.5), "warmup_rounds"),
        (lambda: SignSGD(momentum=1), "momentum"),
        (lambda: gradwire.encode([1.0], Dense()), "tensor"),
        (lambda: gradwire.encode(torch.arange(3), Dense()), "tensor"),
        (lambda: gradwire.encode(torch.ones(3).to_sparse(), Dense()), "tensor"),
        (lambda: gradwire.encode(torch.ones(3, device="meta"), Dense()), "tensor"),
        (lambda: gradwire.encode(torch.tensor(torch.nan), Dense()), "tensor"),
        (lambda: gradwire.encode(torch.ones(3), "stc"), "compressor"),
        (lambda: gradwire.decode("text"), "data"),
        (lambda: gradwire.decode(gradwire.encode(torch.ones(9), STC()), max_elements=8), "max_el"),
        (lambda: gradwire.connect("host", "job", 0, 1), "server"),
        (lambda: gradwire.connect("127.0.0.1:1", "a job", 0, 1), "job"),
        (lambda: gradwire.connect("127.0.0.1:1", "job", 1, 1), "rank"),
        (lambda: gradwire.connect("127.0.0.1:1", "job", 0, 2**40), "world_size"),
        (lambda: gradwire.connect("127.0.0.1:1", "job", 0, 1, timeout=0), "timeout"),
    ],
)
def test_a_bad_argument_raises_value_error_with_its_name(call, argument):
    with pytest.raises(ValueError, match=argument):
        call()

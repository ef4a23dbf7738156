"""A program computes with gradwire what it computes without, or close to that with compression."""

import pytest
import torch
from torch.testing import assert_close

import gradwire
from gradwire import DGC, STC, Auto, Dense, DistributedOptimizer
from tests.python import programs
from tests.python.models import flat, noise
from tests.python.programs import LINEAR_OPTIMIZERS, OPTIMIZERS, PROGRAMS, Program

COMPRESSED = {
    "STC": {"compressor": STC(0.1)},
    "DGC": {"compressor": DGC(0.2, warmup_rounds=0)},
    "local steps": {"compressor": STC(0.3), "local_steps": 2},
    "Auto": {"recipe": Auto(ratio=1), "local_steps": 2},
}


def plain(optimizer, model, name):
    return optimizer


def through(group, **options):
    return lambda inner, model, name: DistributedOptimizer(
        inner, model, group, name=name, **options
    )


def as_vector(weights):
    return torch.cat([torch.view_as_real(w.cfloat()).flatten() for w in weights.values()])


@pytest.mark.parametrize("local_steps", [1, 3])
@pytest.mark.parametrize("program", PROGRAMS)
def test_without_loss_every_loop_computes_what_it_does_alone(on_ranks, program, local_steps):
    def work(group):
        wrap = through(group, compressor=Dense(), local_steps=local_steps)
        return program(wrap).train(range(12)).finish().weights()

    assert_close(on_ranks(2, work), [program(plain).train(range(12)).weights()] * 2)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_without_loss_every_optimizer_computes_what_it_does_alone(on_ranks, name):
    def run(wrap, *part):
        program = Program(wrap, OPTIMIZERS[name], *part).train(range(12)).finish()
        return program.weights(), program.optimizers[0].state_dict()["state"]

    weights, state = run(plain)
    assert_close(on_ranks(2, lambda g: run(through(g, compressor=Dense()))), [(weights, state)] * 2)
    if name in LINEAR_OPTIMIZERS:
        split = on_ranks(2, lambda g: run(through(g, compressor=Dense()), g.rank, 2)[0])
        assert_close(split, [weights] * 2)


def test_the_result_of_a_schedule_free_optimizer_is_that_of_the_whole_batch(on_ranks):
    def run(wrap, *part, steps=30):
        return (
            Program(wrap, programs.ScheduleFree, *part)
            .train(range(steps))
            .finish()
            .optimizers[0]
            .means()
        )

    assert_close(
        on_ranks(2, lambda g: run(through(g, compressor=Dense()), g.rank, 2)), [run(plain)] * 2
    )
    for options in COMPRESSED.values():
        unequal = on_ranks(
            2, lambda g, o=options: run(through(g, **o), g.rank, 2, steps=30 + 4 * g.rank)
        )
        assert_close(*unequal)


@pytest.mark.parametrize("way", COMPRESSED)
@pytest.mark.parametrize(
    ("program", "optimizer"),
    [(program, "SGD") for program in PROGRAMS] + [(Program, name) for name in LINEAR_OPTIMIZERS],
)
def test_with_compression_every_program_stays_close(on_ranks, program, optimizer, way):
    def run(wrap, *part):
        return as_vector(
            program(wrap, OPTIMIZERS[optimizer], *part).train(range(60)).finish().weights()
        )

    start, expected = as_vector(program(plain).weights()), run(plain)
    first, second = on_ranks(2, lambda g: run(through(g, **COMPRESSED[way]), g.rank, 2))
    assert torch.equal(first, second)
    assert (first - expected).norm() < 0.3 * (start - expected).norm()


def test_the_first_step_of_an_unwrapped_optimizer_is_shared_as_a_step(on_ranks):
    def run(wrap, *part):
        program = programs.OnlyLastOptimizerWrapped(wrap, OPTIMIZERS["SGD"], *part)
        return program.train(range(3)).finish().weights()

    shared = on_ranks(2, lambda g: run(through(g, compressor=Dense()), g.rank, 2))
    assert_close(shared, [run(plain)] * 2)


@pytest.mark.parametrize("options", [{"compressor": STC(0.02)}, {"recipe": Auto(ratio=150)}])
def test_a_clamped_weight_does_not_run_away_when_little_is_sent(on_ranks, options):
    def work(group):
        model = torch.nn.ParameterList([noise(0, 10_000)])
        optimizer = DistributedOptimizer(
            torch.optim.SGD(model.parameters(), 0.02), model, group, **options
        )
        model[0].grad = noise(1, 10_000)
        for _ in range(600):
            optimizer.step()
            model[0].data.clamp_(-1, 1)
        optimizer.finish()
        return flat(model).abs().max()

    # Without the clamp the steps alone would carry weights beyond 40.
    assert on_ranks(1, work)[0] < 6


def test_an_overflow_does_not_undo_an_edit(on_ranks):
    def run(wrap):
        program, scaler = programs.Teacher(wrap), torch.amp.GradScaler("cpu")
        for step in range(6):
            program.model.zero_grad()
            scaler.scale(program.loss(step) * (torch.inf if step == 3 else 1)).backward()
            scaler.step(program.optimizers[0])
            scaler.update()
            with torch.no_grad():
                program.between_steps(step)
        return program.weights()

    assert_close(on_ranks(2, lambda group: run(through(group, compressor=Dense())))[1], run(plain))


@pytest.mark.parametrize("options", [{"compressor": STC(0.01)}, {"recipe": Auto(ratio=10)}])
def test_weights_that_one_rank_loads_after_wrapping_become_the_first(on_ranks, options):
    def work(group):
        program = (programs.PretrainedAfterWrapping if group.rank else Program)(
            through(group, **options)
        )
        program.optimizers[0].param_groups[0]["lr"] = 0
        return program.train(range(3)).finish().weights()

    assert_close(on_ranks(2, work), [programs.PretrainedAfterWrapping(plain).weights()] * 2)


def test_the_optimizers_own_methods_are_reached_unless_they_step(group):
    class Sharp(torch.optim.SGD):
        def describe(self):
            return "sharp"

        def second_step(self):
            self.step()

    optimizer = Program(through(group), lambda p: Sharp(p, 0.1)).optimizers[0]
    assert optimizer.describe() == "sharp"
    assert not hasattr(optimizer, "eval")
    with pytest.raises(gradwire.ArgumentError, match="second_step would take a step that is not"):
        optimizer.second_step()


def test_a_timeout_leaves_no_scale_behind(shared_server):
    with gradwire.connect(shared_server.address, "stale-scale", 0, 2, timeout=2) as group:
        wrap = through(group, compressor=gradwire.STC(0.0025))
        program, scaler = Program(wrap), torch.amp.GradScaler("cpu")
        scaler.scale(program.loss(0)).backward()
        with pytest.raises(gradwire.Timeout):
            scaler.step(program.optimizers[0])
        assert not hasattr(program.optimizers[0], "grad_scale")


@pytest.mark.parametrize("fused", [False, True])
def test_small_float16_gradients_are_not_lost_in_unscaling(group, fused):
    model = torch.nn.ParameterList([torch.zeros(4, dtype=torch.float16)])
    sgd = torch.optim.SGD(model.parameters(), 1e6, momentum=0.5, fused=fused)
    optimizer = DistributedOptimizer(sgd, model, group, Dense())
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(model[0].float().sum() * 1e-9).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_close(model[0].detach(), torch.full([4], -2.5e-3).half())


@pytest.mark.parametrize("program", [programs.Teacher, programs.Clamped, programs.TwoOptimizers])
def test_under_auto_a_program_with_adamw_learns_and_its_teacher_follows(on_ranks, program):
    def run(wrap):
        trained = program(wrap, lambda p: torch.optim.AdamW(p, 0.003)).train(range(200)).finish()
        return as_vector(trained.weights())

    start, expected = as_vector(program(plain).weights()), run(plain)
    first, second = on_ranks(
        2, lambda group: run(through(group, recipe=Auto(ratio=1), local_steps=2))
    )
    assert torch.equal(first, second)
    assert (first - expected).norm() < 0.3 * (start - expected).norm()

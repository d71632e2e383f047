"""The ways in which a script can shape its accumulation windows."""

import json

import pytest
from parity import ADAMW, Experts, Pair, mlp, regression
from ranks import on_ranks, setups

SETUPS = setups(ranks=[2], paths=["copying"])
ONE_SETUP = setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)


def passes(pair, count, loss_of=regression):
    pair.reference_backward(loss_of, count)
    for micro_step in range(count):
        pair.engine.backward(loss_of(pair.engine, pair.seed(pair.rank, micro_step)))


def finish(pair):
    pair.engine.step()
    pair.reference_step()


def reductions(path):
    events = json.loads(path.read_text())["traceEvents"]
    return sum(event["name"].startswith("the reduction of") for event in events)


@SETUPS
def test_a_coalesced_window_reduces_once(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), make_optimizer=ADAMW)
        engine, path = pair.engine, tmp_path / str(rank)
        pair.train(steps=3)  # So that the order of gathers and rounds is a learned one.
        with engine.record_timeline(path):
            pair.train(steps=1)
        once, held = reductions(path), engine.memory_report()["memory"]
        for _ in range(3):
            with engine.record_timeline(path):
                with engine.coalesce_grad_reduction():
                    passes(pair, 3)
                    with pytest.raises(RuntimeError, match="inside no_sync"):
                        engine.step()
                finish(pair)
            assert 0 < reductions(path) <= once
        assert engine.memory_report()["memory"] == held
        pair.train(steps=2)

        # Ordinary passes around the block add to the same window.
        pair.reference_backward(regression, 3)
        engine.backward(regression(engine, pair.seed(rank, 0)))
        with engine.coalesce_grad_reduction():
            engine.backward(regression(engine, pair.seed(rank, 1)))
        engine.backward(regression(engine, pair.seed(rank, 2)))
        finish(pair)

        with pytest.raises(KeyError), engine.coalesce_grad_reduction():
            passes(pair, 1)
            raise KeyError
        finish(pair)
        with engine.no_sync(), pytest.raises(RuntimeError, match="cannot be nested"):
            engine.coalesce_grad_reduction().__enter__()

        experts = Pair(setup.config(bf16={"enabled": True}), Experts)
        with experts.engine.coalesce_grad_reduction():
            passes(experts, 2, lambda model, seed: model(seed))
        finish(experts)


@setups(stages=[2], ranks=[2], paths=["copying"], tiers=False)
def test_a_rank_without_a_pass_in_the_block_heeds_earlier_edits(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config())
        engine, reference = pair.engine, pair.reference
        passes(pair, 1)
        for params in (list(pair.model.parameters()), reference.masters):
            params[0].grad = None
            for param in params[1:]:
                param.grad.mul_(0.5)
        with engine.coalesce_grad_reduction():
            if rank == 0:
                engine.backward(regression(engine, 7))
        reference.backward(regression(reference.model, 7), pair.ranks)
        finish(pair)


@SETUPS
def test_unmanaged_windows_end_at_each_step(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config(gradient_accumulation_steps=4, managed_gradient_accumulation=False)
        pair = Pair(config, make_optimizer=ADAMW)
        engine = pair.engine
        for count in (2, 5, 1):
            passes(pair, count)
            assert not engine.is_gradient_accumulation_boundary()
            finish(pair)
        assert (engine.global_steps, engine.global_samples) == (3, 8 * pair.ranks)
        engine.save_checkpoint(tmp_path)
        engine.backward(regression(engine, 7))
        engine.load_checkpoint(tmp_path)
        passes(pair, 3)
        finish(pair)
        assert (engine.global_steps, engine.global_samples) == (4, 11 * pair.ranks)
        with pytest.raises(RuntimeError, match="each call of step"):
            engine.set_gradient_accumulation_boundary(True)


@ONE_SETUP
def test_a_save_within_an_unmanaged_window_resumes_at_its_first_batch(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config(managed_gradient_accumulation=False)
        engine = Pair(config, training_data=list(range(40))).engine
        loader = iter(engine.training_dataloader)
        for count in (2, 3):
            seeds = []
            for _ in range(count):
                seeds.append(int(next(loader)))
                engine.backward(regression(engine, seeds[-1]))
            engine.save_checkpoint(tmp_path)
            engine.step()
        engine.load_checkpoint(tmp_path)
        assert int(next(iter(engine.training_dataloader))) == seeds[0]


@ONE_SETUP
@pytest.mark.parametrize("reproducible", [False, True])
def test_the_batch_size_changes_between_updates(setup, reproducible, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config(gradient_accumulation_steps=2)
        config["shardline"]["reproducible"] = reproducible
        pair = Pair(config)
        engine = pair.engine
        pair.train(steps=1)
        for window in (3, 1, 5):
            engine.set_train_batch_size(2 * window)
            assert engine.get_batch_info() == (2 * window, 1, window)
            pair.train(steps=2)
        assert (engine.global_steps, engine.global_samples) == (7, 4 + 2 * (6 + 2 + 10))

        engine.save_checkpoint(tmp_path)
        with engine.coalesce_grad_reduction():
            engine.backward(regression(engine, 0))
        engine.step()
        with pytest.raises(RuntimeError, match="only between updates"):
            engine.set_train_batch_size(4)
        engine.load_checkpoint(tmp_path)
        with pytest.raises(ValueError, match="different batch sizes"):
            engine.set_train_batch_size(10 + 2 * rank)
        with pytest.raises(ValueError, match="must be a multiple"):
            engine.set_train_batch_size(7)
        with pytest.raises(ValueError, match="`micro_batch_size` must be"):
            engine.set_train_micro_batch_size(0)
        engine.set_train_micro_batch_size(4)
        assert engine.get_batch_info() == (40, 4, 5)
        pair.train(steps=1)
        assert engine.global_samples == 80


@setups(stages=[1, 3], ranks=[3], paths=["copying"], tiers=False)
def test_the_ranks_gradients_can_be_summed(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(gradient_allreduce_op="sum"), mlp)
        for own_backward in (False, True):
            pair.reference_backward(lambda model, seed: pair.ranks * regression(model, seed))
            loss = regression(pair.engine, pair.seed(rank))
            loss.backward() if own_backward else pair.engine.backward(loss)
            finish(pair)

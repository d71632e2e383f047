"""A random small model and training loop for each seed, run on an engine and on a plain twin."""

import dataclasses
import functools
import random

import torch
from parity import randint, randn
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import Twins, gradients

TOKENS = 23
OPTIMIZERS = [
    functools.partial(torch.optim.SGD, lr=0.1),
    functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    # Large epsilons, or the rounding noise of a zero gradient becomes a full step.
    functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-2, weight_decay=0.1),
    functools.partial(torch.optim.RMSprop, lr=0.01, eps=1e-1, momentum=0.5),
]


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        width = choose.choice([7, 13, 19])
        kinds = [
            lambda: nn.Linear(width, width, bias=choose.random() < 0.7),
            lambda: nn.Sequential(nn.Linear(width, 29), nn.GELU(), nn.Linear(29, width)),
            lambda: nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)),
        ]
        self.embedding = nn.Embedding(TOKENS, width)
        self.blocks = nn.ModuleList(choose.choice(kinds)() for _ in range(choose.randint(2, 4)))
        self.head = nn.Linear(width, TOKENS)
        if choose.random() < 0.5:
            self.head.weight = self.embedding.weight
        if choose.random() < 0.5:
            choose.choice(self.blocks).requires_grad_(False)
        # Each is a block, the `use_reentrant` of its recomputation, and how often it has a turn.
        self.route = [
            (choose.randrange(len(self.blocks)), choose.choice([None, True, False]), period)
            for period in choose.choices([1, 1, 1, 2, 3], k=choose.randint(2, 5))
        ]

    def forward(self, seed):
        hidden = self.embedding(randint(seed, TOKENS, 6)) / 2
        for index, reentrant, period in self.route:
            if seed // 100 % period == 0:  # The same on all ranks.
                block = self.blocks[index]
                if reentrant is not None:
                    block = functools.partial(checkpoint, block, use_reentrant=reentrant)
                hidden = hidden + block(hidden).tanh() / 2
        return nn.functional.cross_entropy(self.head(hidden), randint(seed + 1, TOKENS, 6))


def _pick(model, number):
    params = list(model.parameters())
    return params[number % len(params)]


# What scripts do. Each takes a model, its optimizer and a random number.


def clip_norm(model, optimizer, number):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1 + number % 10 / 10)


def clip_value(model, optimizer, number):
    nn.utils.clip_grad_value_(model.parameters(), 0.02)


def read_gradients(model, optimizer, number):
    return gradients(model)


def drop_gradient(model, optimizer, number):
    _pick(model, number).grad = None


def mask_gradient(model, optimizer, number):
    if (gradient := _pick(model, number).grad) is not None:
        gradient[::2] = 0


def assign_gradient(model, optimizer, number):
    param = _pick(model, number)
    param.grad = randn(number, *param.shape) / 10 if param.grad is None else param.grad / 2


def clamp_weight(model, optimizer, number):
    with torch.no_grad():
        _pick(model, number).clamp_(-0.2, 0.2)


def write_row(model, optimizer, number):
    _pick(model, number).data[0] *= 0.5


def try_other_weights(model, optimizer, number):
    trained = [param.data for param in model.parameters()]
    for param in model.parameters():
        param.data = randn(number, *param.shape) / 4
    with torch.no_grad():
        loss = model(0)
    for param, values in zip(model.parameters(), trained, strict=True):
        param.data = values
    return loss


def toggle_block(model, optimizer, number):
    block = model.blocks[number % len(model.blocks)]
    block.requires_grad_(not next(block.parameters()).requires_grad)


def halve_state(model, optimizer, number):
    for key, value in optimizer.state.get(_pick(model, number), {}).items():
        if key != "step" and value is not None:
            value.mul_(0.5)


AFTER_BACKWARD = [
    *(clip_norm, clip_value, read_gradients, drop_gradient, mask_gradient, assign_gradient),
    clamp_weight,
]
AFTER_UPDATE = [clamp_weight, write_row, try_other_weights, toggle_block, halve_state]


def run(setup, seed, directory, updates=5):
    """Collective. Raises AssertionError on all ranks if the engine departs from its twin."""
    choose = random.Random(seed)
    make_model, make_optimizer = functools.partial(RandomModel, seed), choose.choice(OPTIMIZERS)
    keys = {
        "gradient_accumulation_steps": choose.randint(1, 3),
        "gradient_clipping": choose.choice([0, 0, 0.5]),
    }
    twins = Twins(setup.config(**keys), make_model, make_optimizer, lambda model, seed: model(seed))

    def maybe(actions):
        if choose.random() < 0.4:
            action, number = choose.choice(actions), choose.randrange(1000)
            code = functools.wraps(action)(lambda m: action(m, twins.optimizer_of(m), number))
            twins.both(code)

    try:
        for _ in range(updates):
            for _ in range(twins.window):
                twins.backward(choose.choice([None, None, torch.Tensor.backward]))
                maybe(AFTER_BACKWARD)
                twins.step()
            maybe(AFTER_UPDATE)
            if choose.random() < 0.2:
                stage = setup.stage if setup.tiers != ("none", "none") else choose.randrange(4)
                config = dataclasses.replace(setup, stage=stage).config(**keys)
                twins.resume(directory / str(seed), config)
    except AssertionError as error:
        error.add_note(f"The seed was {seed}.")
        raise
    finally:
        twins.engine.destroy()

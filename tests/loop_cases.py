"""Training loops as people write them. `plain_loops.compare` runs them."""

import contextlib
import math
import warnings

import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler


def device_of(model):
    return next(model.parameters()).device


def simple(model, optimizer, loss, steps=range(3)):
    for step in steps:
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()


def clipped(model, optimizer, loss):
    norms = []
    for step, limit in enumerate((0.05, 100, 0.01)):
        loss(step).backward()
        norms.append(clip_grad_norm_(model.parameters(), limit))
        norms.append(clip_grad_norm_(model.parameters(), limit / 2, foreach=False))
        norms.append(clip_grad_norm_(model.parameters(), limit, norm_type=math.inf))
        optimizer.step()
        model.zero_grad()
    return norms


def clipped_in_parts(model, optimizer, loss):
    params = list(model.parameters())
    for step in range(3):
        loss(step).backward()
        clip_grad_norm_(params[:2], 0.01)
        clip_grad_norm_(params[3:], 0.03)
        params[0].grad.mul_(3)
        params[1].grad /= 2
        params[2].grad.mul_(-0.5)
        clip_grad_value_(params[-1:], 0.005)
        optimizer.step()
        optimizer.zero_grad()


def accumulated(model, optimizer, loss):
    """Windows of unequal lengths, with and without `no_sync`, and clipping inside one."""
    for step, length in enumerate((3, 1, 2, 3)):
        for micro in range(length):
            waits = step % 2 == 0 and micro < length - 1 and hasattr(model, "no_sync")
            with model.no_sync() if waits else contextlib.nullcontext():
                (loss(10 * step + micro) / length).backward()
            if step >= 2:
                clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()


def without_zero_grad(model, optimizer, loss):
    """Gradients outlast a step, so these add up, and the last step uses them again."""
    seen = []
    optimizer.register_step_post_hook(lambda *_: seen.append(model[0].weight.grad.norm()))
    for step in range(3):
        loss(step).backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        seen += [param.grad.clone() for param in model.parameters()]
    optimizer.step()
    optimizer.zero_grad()
    assert all(param.grad is None for param in model.parameters())
    return seen


def dropped(model, optimizer, loss):
    for step in range(4):
        loss(step + 10).backward()
        clip_grad_norm_(model.parameters(), 0.01)
        optimizer.zero_grad(set_to_none=step % 2 == 0)  # Also between micro-batches.
        loss(step).backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        if step < 2:
            optimizer.zero_grad(set_to_none=False)
            assert not model[0].weight.grad.any()
            optimizer.step()
        else:
            for param in model.parameters():
                param.grad = None


def cancelled(model, optimizer, loss):
    """Zeros would still let momentum and weight decay move a weight."""
    for step in range(3):
        loss(step).backward()
        if step > 0:
            model[0].weight.grad = None
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def zeroed_through_aliases(model, optimizer, loss):
    for step in range(3):
        loss(step).backward()
        aliases = [param.grad.detach() for param in model.parameters()]
        model[2].weight.grad.mul_(1e-19)
        optimizer.step()
        for alias in aliases:
            alias.zero_()


def with_closure(model, optimizer, loss):
    for step in range(2):
        value = loss(step)

        def closure(value=value):
            optimizer.zero_grad()
            value.backward()
            return value

        with torch.no_grad():
            assert optimizer.step(closure=closure) is value


def scaled(model, optimizer, loss):
    """The second step overflows, in one element and on one rank."""
    scaler = torch.amp.GradScaler(device_of(model).type, init_scale=2.0**10, growth_interval=2)
    seen = []
    for step in range(5):
        value = loss(step)
        if step == 1 and (not hasattr(model, "no_sync") or dist.get_rank() == 0):
            value = value + model[-2].bias[0] * math.inf
        scaler.scale(value).backward()
        if step % 2 == 0:
            scaler.unscale_(optimizer)
            seen.append(clip_grad_norm_(model.parameters(), 0.05).item())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        seen.append(scaler.get_scale())
    assert 2.0**9 in seen
    return seen


def scheduled(model, optimizer, loss):
    rates = []
    with warnings.catch_warnings(action="error"):
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=5)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        for step in range(4):
            simple(model, optimizer, loss, [step])
            schedule.step()
            plateau.step(step)
            rates.append(optimizer.param_groups[0]["lr"])
    return rates


LOOPS = [simple, clipped, clipped_in_parts, accumulated, without_zero_grad, dropped]
LOOPS += [cancelled, zeroed_through_aliases, with_closure, scaled, scheduled]

"""One rank that fine-tunes distilgpt2, and measures the held-out loss on the way."""

import copy
import hashlib
import json
from pydoc_data.topics import topics
from typing import Any

import each_rank
import systems
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import shardline

MODEL = "distilbert/distilgpt2"
BATCH, TOKENS, HELD_OUT_SEQUENCES, LEARNING_RATE = 2, 32, 48, 5e-5
MEASURED_AT = (0, 1 / 12, 1 / 6, 1 / 3, 2 / 3, 1)  # As parts of the run.


def _paragraphs() -> list[str]:
    """The prose of Python's language reference. Topics overlap, so repetitions are dropped."""
    found = (" ".join(part.split()) for key in sorted(topics) for part in topics[key].split("\n\n"))
    return list(dict.fromkeys(part for part in found if len(part) > 100 and part.endswith(".")))


def _sequences(tokenizer: Any, paragraphs: list[str], seed: int) -> torch.Tensor:
    tokens = torch.tensor(tokenizer("\n".join(paragraphs), verbose=False).input_ids)
    rows = tokens.unfold(0, TOKENS, TOKENS)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]


def _own(sequences: torch.Tensor) -> torch.Tensor:
    return sequences.chunk(dist.get_world_size())[dist.get_rank()]


@torch.no_grad()
def _held_out_loss(trained: Any, plain: Any, sequences: torch.Tensor) -> float:
    """In plain fp32 for every run, so that only the trained weights differ."""
    for source, target in zip(trained.parameters(), plain.parameters(), strict=True):
        target.copy_(shardline.utils.safe_get_full_fp32_param(source))
    losses = [plain(batch, labels=batch).loss for batch in _own(sequences).split(8)]
    loss = torch.stack(losses).mean()
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


def main() -> None:
    args = each_rank.start(config=json.loads, seed=int, steps=int)
    tokenizer, paragraphs = AutoTokenizer.from_pretrained(MODEL), _paragraphs()
    held_out = _sequences(tokenizer, paragraphs[::10], 0)[:HELD_OUT_SEQUENCES]
    training = _sequences(tokenizer, [p for i, p in enumerate(paragraphs) if i % 10], args.seed)
    if args.steps * BATCH > len(training):
        raise SystemExit(f"The text lasts for only {len(training) // BATCH} steps.")

    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    plain: Any = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False, **no_dropout)
    model = copy.deepcopy(plain).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0.01)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, args.steps)
    config = args.config | {
        "train_batch_size": BATCH,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": systems.CLIP,
    }
    engine = shardline.initialize(
        model=model, optimizer=optimizer, lr_scheduler=schedule, config=config
    )[0]
    step = systems.engine_step(engine)

    steps, losses = sorted({round(part * args.steps) for part in MEASURED_AT}), []
    for done, batch in enumerate(training.split(BATCH)[: args.steps]):
        if done in steps:
            losses.append(_held_out_loss(model, plain, held_out))
        step(_own(batch))
    losses.append(_held_out_loss(model, plain, held_out))
    text = hashlib.sha256("\n".join(paragraphs).encode()).hexdigest()
    each_rank.finish(args.directory, {"text": text, "steps": steps, "losses": losses})


if __name__ == "__main__":
    main()

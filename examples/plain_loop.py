"""An ordinary PyTorch loop, with one line for Shardline.

torchrun --nproc-per-node 2 plain_loop.py

It trains a small Transformer on Python's own help text, and resumes if it finds a checkpoint.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import shardline

LENGTH, WIDTH = 32, 128


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 1024, dropout=0, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: torch.Tensor = self.head(hidden)
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", default="run", help="a directory for checkpoints")
    args = parser.parse_args()

    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    model, optimizer = shardline.shard(model, optimizer)

    text = torch.tensor(list("\n".join(topics.values()).encode()[:4096]))
    rows = TensorDataset(text.unfold(0, LENGTH + 1, LENGTH))
    sampler = DistributedSampler[tuple[torch.Tensor]](rows)
    device = next(model.parameters()).device
    _, state = shardline.load_checkpoint(model, args.output)
    for epoch in range(state["epochs"] if state else 0, args.epochs):
        sampler.set_epoch(epoch)
        for (batch,) in DataLoader(rows, batch_size=8, sampler=sampler):
            tokens = batch.to(device)
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        shardline.save_checkpoint(model, args.output, "last", {"epochs": epoch + 1})
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

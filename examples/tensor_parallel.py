"""Trains a small Llama on a mesh of data ranks by tensor ranks.

torchrun --nproc-per-node 4 tensor_parallel.py --tensor-ranks 2

torch splits each layer over the tensor ranks, and Shardline shards what a rank has left over the
data ranks. It trains on Python's own help text, and resumes on any mesh if it finds a checkpoint.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM

import shardline

LENGTH = 32
PLAN = {
    "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
    "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
    "model.layers.*.self_attn.o_proj": RowwiseParallel(),
    "model.layers.*.mlp.gate_proj": ColwiseParallel(),
    "model.layers.*.mlp.up_proj": ColwiseParallel(),
    "model.layers.*.mlp.down_proj": RowwiseParallel(),
    "lm_head": ColwiseParallel(output_layouts=Replicate()),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tensor-ranks", type=int, choices=(1, 2, 4), default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", default="run", help="a directory for checkpoints")
    args = parser.parse_args()

    shardline.init_distributed()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data_ranks, left = divmod(dist.get_world_size(), args.tensor_ranks)
    if left:
        parser.error(f"--tensor-ranks must divide the {dist.get_world_size()} ranks")
    mesh = init_device_mesh(device, (data_ranks, args.tensor_ranks), mesh_dim_names=("dp", "tp"))

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes))
    parallelize_module(model, mesh["tp"], PLAN)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer = shardline.shard(model, optimizer, mesh=mesh["dp"])

    # The ranks of a tensor group must see the same samples.
    text = torch.tensor(list("\n".join(topics.values()).encode()[:2049]))
    rows = TensorDataset(text.unfold(0, LENGTH, LENGTH))
    sampler = DistributedSampler[tuple[torch.Tensor]](rows, data_ranks, mesh["dp"].get_local_rank())
    _, state = shardline.load_checkpoint(model, args.output)
    for epoch in range(state["epochs"] if state else 0, args.epochs):
        sampler.set_epoch(epoch)
        for (batch,) in DataLoader(rows, batch_size=16 // data_ranks or 1, sampler=sampler):
            tokens = batch.to(device)
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        shardline.save_checkpoint(model, args.output, "last", {"epochs": epoch + 1})
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

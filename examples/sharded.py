"""Start a model that no rank ever holds whole.

torchrun --standalone --nproc-per-node 2 examples/sharded.py
"""

import os
import sys
from hashlib import sha256

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import gainstage as gs

VOCABULARY, WIDTH = 1001, 64


def build():
    blocks = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
        for _ in range(4)
    ]
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH, padding_idx=0),
        *blocks,
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, VOCABULARY),
    )
    model[-1].weight = model[0].weight
    return model


def next_token_loss(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def leave():
    dist.barrier()
    dist.destroy_process_group()
    # Gloo's threads outlive their group, and abort the process if they free a tensor as Python shuts down.
    sys.stdout.flush()
    os._exit(0)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    text = torch.randint(1, VOCABULARY, (8, 17), generator=torch.Generator().manual_seed(dist.get_rank()))
    inputs, target = text[:, :-1].to(device), text[:, 1:].to(device)

    with torch.device("meta"):
        model = build()
    plan = gs.plan(model, inputs, seed=0)
    for block in model[1:-2]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    plan.apply(model, device=device)

    # Gathered here only to show that the weights do not depend on the number of ranks.
    weights = torch.cat([parameter.full_tensor().flatten() for parameter in model.parameters()])
    report = gs.check(model, inputs, target, loss=next_token_loss)
    if dist.get_rank() == 0:
        print(report)
        print("weights:", sha256(weights.detach().cpu().numpy()).hexdigest()[:16])
    leave()


if __name__ == "__main__":
    main()

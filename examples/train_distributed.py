"""Trains a compiled transformer under DistributedDataParallel, in processes on this machine.

Every batch has its own length, on each rank. The task is to tell which token starts a sequence.

python examples/train_distributed.py --ranks 2 --steps 200
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import anyshape

TOKENS, WIDTH, LONGEST = 8, 32, 48


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(TOKENS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, ids):
        hidden = self.layer(self.tokens(ids) + self.positions.weight[: ids.shape[1]])
        return nn.functional.cross_entropy(self.head(hidden[:, -1]), ids[:, 0])


def new_model():
    torch.manual_seed(0)
    model = Classifier()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def batch_of(step, rank):
    generator = torch.Generator().manual_seed(step * 1000 + rank)
    return torch.randint(TOKENS, (32, int(torch.randint(2, LONGEST, (), generator=generator))), generator=generator)


def train(rank, options, meeting_place):
    dist.init_process_group("gloo", init_method=meeting_place, rank=rank, world_size=options.ranks)
    model, optimiser = new_model()
    fast = anyshape.compile(model)
    parallel = DistributedDataParallel(fast)
    for step in range(options.steps):
        loss = parallel(batch_of(step, rank))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if rank == 0 and (step % 50 == 0 or step == options.steps - 1):
            print(f"step {step:4}  loss {loss.item():.3f}", flush=True)
    print(f"rank {rank}: programs: {len(fast.programs)}, uncompiled calls: {fast.eager_calls}\n", end="", flush=True)
    if options.output:
        torch.save(model.state_dict(), options.output / f"rank{rank}.pt")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", type=Path, help="a folder for each rank's final weights")
    options = parser.parse_args()
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
    # The ranks share this machine's processors, and talk only over its loopback interface.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // options.ranks, 1)))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (options, Path(folder, "meeting").as_uri()), options.ranks)


if __name__ == "__main__":
    main()

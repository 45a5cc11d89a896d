"""DistributedDataParallel, with one word changed from "gloo".

torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("coterie")
rank, size = dist.get_rank(), dist.get_world_size()

# Every rank makes the same data, and trains on its share.
torch.manual_seed(0)
points = torch.randn(4096, 2)
labels = (points.norm(dim=1) > 1.2).long()
points, labels = points[rank::size], labels[rank::size]

model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(100):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(points), labels).backward()
    optimizer.step()

with torch.no_grad():
    counts = torch.tensor([(model(points).argmax(1) == labels).sum(), len(labels)])
dist.all_reduce(counts)
if rank == 0:
    print(f"{size} ranks on {dist.get_backend()}: {counts[0] / counts[1]:.1%} right")
dist.destroy_process_group()

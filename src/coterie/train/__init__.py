"""The pieces of a distributed training step, for NumPy arrays and torch tensors.

from coterie.train import ShardedOptimizer

optimizer = ShardedOptimizer(world, model.parameters(), torch.optim.AdamW, lr=1e-3)
loss.backward()
optimizer.step(max_norm=1.0)
"""

from coterie.train._clipping import clip_by_global_norm
from coterie.train._optimizer import ShardedOptimizer
from coterie.train._scaler import LossScaler
from coterie.train._sync import GradientSync

__all__ = ["GradientSync", "LossScaler", "ShardedOptimizer", "clip_by_global_norm"]

"""Lightning's Trainer over Shardline: `Trainer(strategy=ShardlineStrategy())`.

Import `lightning` or `pytorch_lightning` first, since the strategy can belong to only one of them.
"""

import sys

from shardline._lightning.checkpoints import consolidate_checkpoint
from shardline._lightning.strategy import ShardlineStrategy
from shardline._util.public import claim_classes

__all__ = ["ShardlineStrategy", "consolidate_checkpoint"]

claim_classes(sys.modules[__name__])

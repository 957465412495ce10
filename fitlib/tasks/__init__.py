"""Ready-made modules, and what long sequences need."""

from fitlib.tasks.schedules import NoamLR, WarmupLR
from fitlib.tasks.seq2seq import Seq2Seq
from fitlib.tasks.sharded_loss import sharded_cross_entropy, sharded_sum
from fitlib.tasks.supervised import Supervised
from fitlib.tasks.token_batches import TokenBatchSampler
from fitlib.tasks.transformers import TransformersTask
from fitlib.tasks.truncated import TruncatedBPTT

__all__ = [
    "NoamLR",
    "Seq2Seq",
    "Supervised",
    "TokenBatchSampler",
    "TransformersTask",
    "TruncatedBPTT",
    "WarmupLR",
    "sharded_cross_entropy",
    "sharded_sum",
]

"""Fixes in a framework's own words, for users who never build the object that the plain fix speaks of."""

from __future__ import annotations

from typing import Iterable, NamedTuple


class Words(NamedTuple):
    """Each but `name` completes the sentence "With NAME, ...". An empty one means that the plain fix applies."""

    name: str = ""
    unused_parameters: str = ""
    stopping: str = ""  # on every rank at once
    batches: str = ""  # as many on every rank
    timeout: str = ""

    def sentence(self, advice: str) -> str:
        """Returns one of the above, ready to follow a fix."""
        return f" With {self.name}, {advice}." if advice else ""


_LIGHTNING = Words(
    "Lightning",
    unused_parameters='pass strategy="ddp_find_unused_parameters_true" to the Trainer',
    stopping="set `trainer.should_stop = trainer.strategy.reduce_boolean_decision(stop, all=False)` on every rank",
    batches="set `limit_train_batches` to the least that any rank has",
    timeout="pass `DDPStrategy(timeout=...)`",
)
# By package. A framework comes before those that it is built on.
_WORDS = {
    "transformers": Words(
        "Transformers",
        unused_parameters="pass ddp_find_unused_parameters=True to TrainingArguments",
        stopping="set `control.should_training_stop` on every rank in the same step",
        batches="let the Trainer split one dataset that is the same on every rank",
    ),
    "lightning": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "accelerate": Words(
        "Accelerate",
        unused_parameters="pass kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)]",
        timeout="pass kwargs_handlers=[InitProcessGroupKwargs(timeout=...)]",
    ),
}

_SAME_KEYS = "with sync_dist=True, log the same keys on every rank."
_SAME_MONITOR = "if ModelCheckpoint monitors a metric, log that on every rank, with sync_dist=True."
# Where frameworks make collectives that are easy to overlook, by package and by file or function
_HIDDEN_CALLS = {
    ("lightning", "result.py"): _SAME_KEYS,
    ("lightning", "_save_monitor_checkpoint"): _SAME_MONITOR,
    ("transformers", "generate"): "if the model is sharded, pass synced_gpus=True to `generate`.",
}


def advice_at(package: str, file: str, function: str) -> str:
    """Returns the usual fix for ranks that part at this frame, if there is one."""
    package = package.replace("pytorch_lightning", "lightning")
    return _HIDDEN_CALLS.get((package, file)) or _HIDDEN_CALLS.get((package, function.rpartition(".")[2]), "")


def among(packages: Iterable[str]) -> Words:
    """Returns the words of the framework that one of these packages is, if any."""
    present = set(packages)
    return next((words for package, words in _WORDS.items() if package in present), Words())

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

# Libraries' functions whose collectives are easy to overlook, by file and name. Each sentence follows a fix.
_FUNCTIONS = {
    ("distributed.py", "forward"): "DDP's forward broadcasts the buffers, so on one rank alone call `model.module`.",
    ("module.py", "log_dict"): "With sync_dist=True, every rank must log the same keys.",
    ("utils.py", "generate"): "With a sharded model, pass synced_gpus=True to `generate`.",
}


def on_function(file: str, function: str) -> str:
    """Returns what to know of a library's function, ready to follow a fix."""
    advice = _FUNCTIONS.get((file, function.rpartition(".")[2]))
    return f" {advice}" if advice else ""


def among(packages: Iterable[str]) -> Words:
    """Returns the words of the framework that one of these packages is, if any."""
    present = set(packages)
    return next((words for package, words in _WORDS.items() if package in present), Words())

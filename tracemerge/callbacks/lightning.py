"""Log energy through Lightning's Trainer."""

import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracemerge.api.record import Devices, Output
from tracemerge.callbacks.meter import StepMeter

# Lightning has two packages, and a trainer takes only the callbacks of its own.
if TYPE_CHECKING or "lightning.pytorch" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

__all__ = ["EnergyCallback"]


def _count_input_ids(batch: Any) -> float:
    return batch["input_ids"].numel() if isinstance(batch, Mapping) and "input_ids" in batch else math.nan


class EnergyCallback(Callback):
    """Mark the optimizer's steps, and log their joules every `log_every_n_steps`.

    Args:
        tokens: The tokens of one batch on one rank, or a function that counts them in a batch. By default, the size
            of the batch's `input_ids`, padding included.
        output: The folder for the recording, unless one runs already. By default, `power` in the trainer's `log_dir`.
        devices: The GPUs to record, as in `tracemerge.record`.
    """

    def __init__(
        self,
        *,
        tokens: float | Callable[[Any], float] = _count_input_ids,
        output: Output = None,
        devices: Devices = None,
    ) -> None:
        self._tokens, self._output, self._devices = tokens, output, devices
        self._meter: StepMeter | None = None
        self.path: Path | None = None  # of this host's recording, once training has begun

    def on_train_start(self, trainer: Any, module: Any) -> None:
        folder = trainer.log_dir or trainer.default_root_dir
        self._meter = StepMeter(self._output or Path("" if "://" in str(folder) else folder, "power"), self._devices)
        self.path, self._steps = self._meter.path, 0
        self._began_at: int | None = None  # the trainer's `global_step`, while a step is open

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        assert self._meter
        if self._began_at is None:
            self._began_at, self._step_tokens = trainer.global_step, 0.0
            self._meter.begin_step()
        self._step_tokens += self._tokens(batch) if callable(self._tokens) else self._tokens

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        assert self._meter
        if trainer.accumulate_grad_batches > 1 and trainer.global_step == self._began_at:
            return
        self._meter.end_step(float(self._step_tokens) / _ranks_with_one_batch(trainer))
        self._began_at, self._steps = None, self._steps + 1
        if self._steps % (trainer.log_every_n_steps or 1) == 0:
            _log(trainer, self._meter.metrics())

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if self._meter:
            self._meter.pause("evaluate")

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if self._meter:
            self._meter.resume()

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        if self._meter and self._began_at is None:  # no event says when the file is written
            self._meter.pause("checkpoint")

    def on_train_end(self, trainer: Any, module: Any) -> None:
        assert self._meter
        _log(trainer, self._meter.metrics(last=True))
        self._close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._meter:
            self._meter.close()
        self._meter = None


def _ranks_with_one_batch(trainer: Any) -> float:
    """Count the ranks that hold the same batch, as under tensor parallelism: the sampler gives each replica its own."""
    sampler = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
    return float(trainer.world_size / (sampler.get("num_replicas") or trainer.world_size))


def _log(trainer: Any, metrics: dict[str, float]) -> None:
    if metrics:
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=max(trainer.global_step - 1, 0))  # the number that the step's loss has

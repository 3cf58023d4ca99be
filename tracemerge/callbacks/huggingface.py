"""Log energy through Hugging Face's Trainer."""

import math
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from tracemerge.api.record import Devices, Output
from tracemerge.callbacks.meter import StepMeter
from tracemerge.model.errors import TracemergeError

__all__ = ["EnergyCallback"]


class EnergyCallback(TrainerCallback):
    """Mark the steps, and log their joules whenever the trainer logs: `trainer.add_callback(EnergyCallback(trainer))`.

    Args:
        trainer: The trainer to log through. A callback has no other way to reach its history and all its loggers.
        tokens: The tokens of one step on one rank. By default the trainer's own count, which it keeps if
            `include_num_input_tokens_seen` is set.
        output: The folder for the recording, unless one runs already. By default, `power` in the `output_dir`.
        devices: The GPUs to record, as in `tracemerge.record`.
    """

    def __init__(
        self, trainer: Trainer, *, tokens: float | None = None, output: Output = None, devices: Devices = None
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise TracemergeError("EnergyCallback needs the trainer: trainer.add_callback(EnergyCallback(trainer)).")
        self._trainer, self._tokens, self._output, self._devices = trainer, tokens, output, devices
        self._meter: StepMeter | None = None
        self.path: Path | None = None  # of this host's recording, once training has begun

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._meter = StepMeter(self._output or Path(args.output_dir, "power"), self._devices)
        self.path, self._tokens_seen = self._meter.path, state.num_input_tokens_seen

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._meter
        self._meter.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._meter
        counted, self._tokens_seen = state.num_input_tokens_seen - self._tokens_seen, state.num_input_tokens_seen
        tokens = self._tokens or counted / args.world_size or math.nan  # its count is of all ranks
        self._meter.end_step(tokens / self._trainer.get_tp_size())  # tensor-parallel ranks hold the same tokens
        self._log_and_pause(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # By `on_train_end` the loggers have closed.
        self._log_and_pause(control, last=control.should_training_stop or state.epoch >= state.num_train_epochs)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._meter and control.should_save:
            self._meter.pause("checkpoint")
        elif self._meter:
            self._meter.resume()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._meter:
            self._meter.resume()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._meter:
            self._meter.close()
        self._meter = None

    def _log_and_pause(self, control: Any, last: bool = False) -> None:
        """Log, and mark what the trainer is about to do. It has no event for the start of either."""
        assert self._meter
        should_log = control.should_log
        if (should_log or last) and (metrics := self._meter.metrics(last)):
            self._trainer.log(metrics)
            control.should_log = should_log  # logging clears it, and the loss is still to come
        if control.should_evaluate or control.should_save:
            self._meter.pause("evaluate" if control.should_evaluate else "checkpoint")

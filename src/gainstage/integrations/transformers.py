"""A callback for transformers' Trainer: `pip install 'gainstage[transformers]'`."""

from typing import Any

import torch
from accelerate.state import AcceleratorState  # type: ignore[import-untyped]
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from gainstage.integrations.supervision import Supervisor, refuse_sharding


class GainstageCallback(Supervisor, TrainerCallback):
    """Checks the model on one batch with its own loss, then watches it train. See `Supervisor` for keywords.

    >>> callbacks = [GainstageCallback(strict=True, every=100)]
    """

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if AcceleratorState().distributed_type in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
            raise refuse_sharding()
        self._begin(
            kwargs["model"],
            _own_loader(kwargs["train_dataloader"], args),
            kwargs["optimizer"],
            step=state.global_step,
            resumed=state.global_step > 0,
            main=state.is_world_process_zero,
        )

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._end()


def _own_loader(loader: DataLoader[Any], args: TrainingArguments) -> DataLoader[Any]:
    """Drawing from the trainer's loader would move its sampler on, and change the run."""
    return DataLoader(
        loader.dataset,
        batch_size=args.per_device_train_batch_size,
        shuffle=not isinstance(loader.dataset, IterableDataset),
        collate_fn=loader.collate_fn,
        generator=torch.Generator().manual_seed(args.seed),
    )

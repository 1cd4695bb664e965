"""Reads tensors from files, and never runs pickled code."""

import argparse
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from gainstage.errors import GainstageError

SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")


class _Archive(Mapping[str, Any]):
    """An .npz file, of which only the arrays that are asked for are unpacked."""

    def __init__(self, path: Path, names: list[str]) -> None:
        self._path, self._names = path, names

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return read(self._path, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def read(path: Path, array: str | None = None) -> Any:
    """A tensor or NumPy array, or a mapping or sequence of them. `array` picks one from an .npz file."""
    if not path.is_file():
        raise GainstageError(f"There is no file {path}.")
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise GainstageError(f"Cannot read {path}. Save the tensors as .npy, .npz, .safetensors or .pt.")
    try:
        if suffix == ".npy":
            return np.load(path, mmap_mode="r", allow_pickle=False)
        if suffix == ".npz":
            with np.load(path, allow_pickle=False) as archive:
                return _Archive(path, archive.files) if array is None else archive[array]
        if suffix == ".safetensors":
            return load_file(path)
        # Checkpoints often keep their script's arguments, which are plain data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise GainstageError(
            f"{path} holds more than tensors, or is damaged, and gainstage never runs pickled code. "
            "Save tensors alone, as in torch.save(model.state_dict(), FILE) or torch.save((x, y), FILE)."
        ) from error
    except Exception as error:
        raise GainstageError(
            f"Cannot read {path} as a {suffix} file of plain numbers. {type(error).__name__}: "
            f"{str(error).partition('. ')[0]}"
        ) from error

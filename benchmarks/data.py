"""Real data that needs no download. Each function returns `(train, held_out)`, shared between callers."""

import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

CACHE = Path(__file__).parent / ".cache"


class Split(NamedTuple):
    inputs: torch.Tensor
    labels: torch.Tensor


@cache
def digits():
    """scikit-learn's 8×8 digits (Alpaydin and Kaynak, UCI): [1437, 64] and [360, 64], ten classes."""
    from sklearn.datasets import load_digits

    pixels, labels = (torch.from_numpy(array) for array in load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    train, held_out = order.split(len(order) * 4 // 5)
    # One mean and scale for all pixels, since the corners are blank in every image.
    pixels = ((pixels - pixels[train].mean()) / pixels[train].std()).float()
    return Split(pixels[train], labels[train]), Split(pixels[held_out], labels[held_out])


@cache
def mnist1d():
    """MNIST-1D (Greydanus and Kobak 2024), standardised: [4000, 40] and [1000, 40], ten classes."""
    path = CACHE / "mnist1d.pt"
    if not path.exists():
        from mnist1d.data import make_dataset

        made = make_dataset()
        CACHE.mkdir(exist_ok=True)
        torch.save({key: torch.from_numpy(made[key]) for key in ("x", "y", "x_test", "y_test")}, path)
    saved = torch.load(path)
    return Split(saved["x"].float(), saved["y"]), Split(saved["x_test"].float(), saved["y_test"])


@cache
def source_bytes():
    """The standard library's top-level modules as int64 vectors of bytes; every tenth file is held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    held_out = files[::10]
    return _read([file for file in files if file not in held_out]), _read(held_out)


def _read(files):
    joined = bytearray(b"".join(file.read_bytes() for file in files))
    return torch.frombuffer(joined, dtype=torch.uint8).long()

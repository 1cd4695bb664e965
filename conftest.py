"""Every test and doctest draws the same numbers on every run."""

import pytest
import torch

# For the data that test modules draw when they are imported.
torch.manual_seed(0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)

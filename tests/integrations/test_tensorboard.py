import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import gainstage as gs
from gainstage.integrations.tensorboard import TensorBoard


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensorboard_reads_back_what_was_measured(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer, x, stds = torch.optim.SGD(model.parameters(), 0.01), torch.randn(32, 8), []
    with gs.watch(model, optimizer, every=2, callback=TensorBoard(tmp_path)):
        for step in range(5):
            if step == 4:
                model[2].weight.data.fill_(torch.inf)
            stds.append(nn.functional.linear(x, model[0].weight, model[0].bias).std().item())
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    events = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    assert [point.step for point in events.Scalars("std/0")] == [0, 2, 4]
    assert [point.value for point in events.Scalars("std/0")] == pytest.approx(stds[::2], rel=0.01)
    assert sum(events.Histograms("values/0")[0].histogram_value.bucket) == pytest.approx(1, abs=0.01)
    assert any(tag.startswith("findings/") for tag in events.Tags()["tensors"])

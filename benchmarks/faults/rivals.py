"""Other diagnostic packages. Each returns its numbers of alarms: the gravest, and all."""

import contextlib
import io

from torch import nn

STEPS = 20


def torchmortem(trial):
    """It judges a run, not a start, so it is given twenty steps at its most thorough."""
    from torchmortem import Autopsy

    optimizer = trial.optimize(trial.model)
    with Autopsy(trial.model, optimizer=optimizer, sampling="thorough") as autopsy:
        for step in range(STEPS):
            optimizer.zero_grad()
            loss = trial.draw(step, trial.size).loss_of(trial.model)
            loss.backward()
            optimizer.step()
            autopsy.step(loss=loss.item())
    severities = [finding.severity.name for finding in autopsy.get_report().findings]
    return severities.count("CRITICAL"), len(severities) - severities.count("INFO")


class _Closed(nn.Module):
    """torchdiag passes one tensor, so the batch is bound here."""

    def __init__(self, model, batch):
        super().__init__()
        self.model, self.batch = model, batch

    def forward(self, _):
        return self.batch.loss_of(self.model)


def torchdiag(trial):
    """It prints its verdicts. What its step check lists as issues, or marks as critical, counts as grave."""
    import torch
    import torchdiag

    model, unused = _Closed(trial.model, trial.draw(0, trial.size)), torch.zeros(trial.size, 1)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        torchdiag.check_dead_neurons(model, unused)
        torchdiag.verify_step(
            model.train(), trial.optimize(trial.model), lambda loss, _: loss, unused, unused
        )
        torchdiag.check_gradients(model)
    text = printed.getvalue()
    grave = text.count("ISSUES FOUND") + text.upper().count("CRITICAL")
    return grave, grave + text.count("⚠")


RIVALS = {"torchmortem": torchmortem, "torchdiag": torchdiag}

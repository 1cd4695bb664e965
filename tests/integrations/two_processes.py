"""Run by test_lightning.py: each process draws its own start, and all must end with the same weights."""

import lightning
import torch

from examples.sharded import leave
from gainstage.integrations.lightning import GainstageCallback
from tests.integrations.test_lightning import Classifier, fit


class Witness(lightning.Callback):
    def on_fit_start(self, trainer, module):
        torch.manual_seed(trainer.global_rank)

    def on_train_end(self, trainer, module):
        first, second = module.all_gather(module.net[0].weight.data)
        module.print(f"equal: {first.equal(second)}, std: {first.std():.2f}")


if __name__ == "__main__":
    fit(Classifier(2), Witness(), GainstageCallback(init={"scheme": "orthogonal"}, every=1), devices=2)
    leave()

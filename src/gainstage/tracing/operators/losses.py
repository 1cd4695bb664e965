"""Criteria: what each expects of the prediction, and what the target looks like."""

from dataclasses import replace

import torch
from torch import Tensor

from gainstage.graph import Expectation, Loss, Node
from gainstage.tracing.builder import Builder
from gainstage.tracing.calls import Call
from gainstage.tracing.operators.table import lowers

_EXPECTS: dict[str, Expectation] = {
    "cross_entropy": "class logits",
    "nll_loss": "log-probabilities",
    "kl_div": "log-probabilities",
    "binary_cross_entropy_with_logits": "binary logits",
    "multilabel_soft_margin_loss": "binary logits",
    "binary_cross_entropy": "probabilities",
    "mse_loss": "values",
    "l1_loss": "values",
    "smooth_l1_loss": "values",
    "huber_loss": "values",
    "gaussian_nll_loss": "values",
}
_OTHERS = """
    ctc_loss poisson_nll_loss soft_margin_loss multi_margin_loss multilabel_margin_loss hinge_embedding_loss
    margin_ranking_loss cosine_embedding_loss triplet_margin_loss
"""


@lowers(" ".join([*_EXPECTS, _OTHERS]))
def criterion(graph: Builder, call: Call) -> Node:
    if call.name not in _EXPECTS:
        operands = [graph.node(tensor) for tensor in call.operands]
        return graph.add(Loss("other"), operands, call.shape)
    prediction, target = call.first, call.get(1, "target")
    by_class = call.name in ("cross_entropy", "nll_loss") and prediction.ndim > 1
    op = Loss(_EXPECTS[call.name], axis=1 - prediction.ndim if by_class else -1)
    node = graph.add(op, (graph.node(prediction), graph.node(target)), call.shape)
    if graph.tracked(target) is None or not target.requires_grad:
        shape = prediction.shape
        graph.later(node, target, lambda: _with_target(op, shape, target))
    return node


def _with_target(loss: Loss, shape: torch.Size, target: Tensor) -> Loss:
    if not target.is_floating_point() and loss.expects in ("class logits", "log-probabilities"):
        classes = shape[loss.axis]
        labels = target[(target >= 0) & (target < classes)]
        shares = labels.bincount(minlength=classes) / max(len(labels), 1)
        return replace(loss, target_mean=tuple(shares.tolist()), samples=len(labels))
    # With more than two axes, nothing here says which of them holds the units.
    by_unit = target.shape == shape and len(shape) == 2
    columns = target.float() if by_unit else target.float().reshape(-1, 1)
    mean, std = torch.stack([columns.mean(0), columns.std(0, correction=0)]).tolist()
    return replace(loss, target_mean=tuple(mean), target_std=tuple(std), samples=len(columns))

"""Models that users put together from parts: `nn.Transformer`, and a LoRA adapter on a trained base."""

import copy
from functools import cache

import torch
from torch import nn

from benchmarks.zoo import tasks
from benchmarks.zoo.case import Case
from benchmarks.zoo.training import train
from benchmarks.zoo.transformers_models import DEPTH, HEADS, WIDTH, build


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(tasks.VOCABULARY, WIDTH)
        self.positions = nn.Embedding(tasks.CONTEXT, WIDTH)
        self.transformer = nn.Transformer(WIDTH, HEADS, DEPTH // 2, DEPTH // 2, 2 * WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, tasks.VOCABULARY)

    def embed(self, text):
        return self.tokens(text) + self.positions(torch.arange(text.shape[1]))

    def forward(self, source, prefix):
        mask = self.transformer.generate_square_subsequent_mask(prefix.shape[1])
        decoded = self.transformer(self.embed(source), self.embed(prefix), tgt_mask=mask, tgt_is_causal=True)
        return self.head(decoded).mT  # cross_entropy wants the classes second.


@cache
def _trained_base():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        base = build("CausalLM", "llama")
        train(base, tasks.NEXT_BYTE, steps=150)
    base.zero_grad()
    return base


def _lora():
    """The base has learnt to read forwards; the adapter must teach it to read backwards."""
    from peft import LoraConfig, get_peft_model

    return get_peft_model(copy.deepcopy(_trained_base()), LoraConfig(task_type="CAUSAL_LM"))


CASES = [
    Case("torch/transformer", Translator, tasks.RESTORE_BYTES_WITH_CRITERION, 220),
    Case("peft/lora", _lora, tasks.PREVIOUS_BYTE, 220),
]

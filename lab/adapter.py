"""The adapter gives any language model of transformers the methods of GPT that scoring and sampling call."""

import math
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from model import GPT, Cache, GPTConfig
from posenc import Encoding, require

# A stretch of running text gets this many masks after it. Right before [SEP], BERT expects a full stop: a word there
# has a loss of 13 nats, against 4 with the masks.
OPEN_END = 3


class Adapter(GPT):
    """This wraps a model that does not load into model.py, for the given `reason`. It has none of our layers."""

    def __init__(self, theirs: Any, tokenizer: Any, length: int, causal: bool, reason: str) -> None:
        nn.Module.__init__(self)
        self.theirs = theirs
        self.reason = reason
        self.embed = theirs.get_input_embeddings()
        self.mask_token = tokenizer.mask_token_id
        # These tokens, such as [CLS] and [SEP], go around a text.
        self.ends = tokenizer("").input_ids if not causal else []
        n_ids = len(self.embed.weight) + (not causal)  # our masked models have the mask as one more id
        self.config = GPTConfig(n_ids, length - len(self.ends) - (0 if causal else OPEN_END), causal=causal)
        self.posenc = Encoding(self.config.shape)
        self.posenc.name = theirs.config.model_type
        config = theirs.config.get_text_config()
        has_table = stated_length(config) and not getattr(config, "rope_parameters", None)
        self.posenc.max_length = length - len(self.ends) if has_table else math.inf

    def forward(self, idx: Tensor, pos: Tensor | None = None, cache: Any = None) -> Tensor:
        require(pos is None, f"a {self.posenc.name} model of transformers takes no position ids here")
        self.check_positions(idx, None, None, idx.size(1) + (cache.length if cache else 0))
        if not self.config.causal:
            return self.with_ends(idx, lambda ids: self.theirs(ids).logits)
        if cache is None:
            return self.theirs(idx, use_cache=False).logits
        # The name depends on the version of transformers.
        name = "cache" if "cache" in signature(self.theirs.forward).parameters else "past_key_values"
        output = self.theirs(idx, **{name: cache.get("theirs")}, use_cache=True)
        cache["theirs"] = output[name]
        cache.length += idx.size(1)
        return output.logits

    def with_ends(self, idx: Tensor, run: Any) -> Tensor:
        """Run a masked model on texts between the tokens that it expects, and return the outputs of the texts alone."""
        ends = idx.new_tensor(self.ends).expand(len(idx), -1)
        is_started = idx[:, 0] == ends[:, 0]  # a whole document begins with that token already
        if is_started.any() and not is_started.all():
            return torch.cat([self.with_ends(row[None], run) for row in idx])
        added = 0 if is_started.all() else 1
        ids = torch.where(idx == self.config.vocab_size - 1, self.mask_token, idx)
        return run(torch.cat((ends[:, :added], ids, ends[:, 1:]), 1))[:, added : added + idx.size(1)]

    def hidden(self, idx: Tensor, pos: Tensor | None = None, cache: Cache | None = None, last: int = 0) -> Tensor:
        """Return the input of the head, which meanwhile gets one token. All the logits could outweigh the model."""
        inputs = []

        def keep_input(head: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            inputs.append(arguments[0])
            return arguments[0][:, :1]

        def run(ids: Tensor) -> Tensor:
            self.theirs(ids)
            return inputs.pop()

        with self.theirs.get_output_embeddings().register_forward_pre_hook(keep_input):
            if self.config.causal:
                self(idx, pos, cache)
                return inputs.pop()[:, -last:]
            self.check_positions(idx, None, None, idx.size(1))
            return self.with_ends(idx, run)[:, -last:]

    def logits(self, x: Tensor) -> Tensor:
        """Give x to the head in a pass over one token, so that any scaling or capping of the logits follows too."""
        head = self.theirs.get_output_embeddings()
        with head.register_forward_pre_hook(lambda *_: x.reshape(1, -1, x.size(-1))):
            logits = self.theirs(torch.zeros(1, 1, dtype=torch.long, device=x.device)).logits
        return logits.reshape(*x.shape[:-1], -1)


def stated_length(config: Any) -> int:
    """Return the context length that a config states, under any of its usual names, or else 0."""
    names = ("max_position_embeddings", "max_seq_len", "context_length")
    return max(0, next((getattr(config, name) for name in names if getattr(config, name, None)), 0))


def require_our_model(model: GPT, what: str) -> None:
    if isinstance(model, Adapter):
        require(False, f"{what} needs the layers of model.py, and {model.reason}")

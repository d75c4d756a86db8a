"""This wraps the GPT of model.py as a model of transformers. export.py puts this file beside the weights."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput
from transformers.utils import can_return_tuple

from model import GPT, GPTConfig


class NanoposConfig(PreTrainedConfig):  # type: ignore[misc]
    """This config has the values of GPTConfig in its field `gpt`."""

    model_type = "nanopos"


class NanoposModel(PreTrainedModel):  # type: ignore[misc]
    config_class = NanoposConfig
    _no_split_modules = ["GPT"]

    def __init__(self, config: NanoposConfig) -> None:
        super().__init__(config)
        # transformers builds on the meta device, and then fills only what the state dict holds. So an encoding's
        # constants are computed on the CPU, and those that are buffers join the state dict.
        with torch.device("cpu"):
            self.gpt = GPT(GPTConfig(**config.gpt | {"vocab_size": config.vocab_size}))
        for module in self.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer, persistent=True)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Do nothing, since GPT has initialised its own weights."""

    def get_input_embeddings(self) -> nn.Module:
        return self.gpt.embed

    def set_input_embeddings(self, embed: nn.Embedding) -> None:
        self.gpt.embed = embed

    def get_output_embeddings(self) -> nn.Module | None:
        return self.gpt.head

    def set_output_embeddings(self, head: Any) -> None:
        self.gpt.head = head

    def run_texts(self, ids: Tensor, pos: Tensor | None, embeds: Tensor | None) -> list[Tensor]:
        """Return each block's input, the final normed state and the logits, for texts that have no padding."""
        states = []
        with ExitStack() as hooks:
            for block in set(self.gpt.blocks):
                hooks.enter_context(block.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])))
            hooks.enter_context(self.gpt.norm.register_forward_hook(lambda _, inputs, output: states.append(output)))
            hooks.enter_context(self.gpt.embed.register_forward_hook(lambda *_: embeds))  # None changes nothing
            logits = self.gpt(ids, pos)
        return [*states, logits]

    def run(
        self, ids: Any, mask: Tensor | None, pos: Tensor | None, embeds: Tensor | None, options: dict[str, Any]
    ) -> list[Tensor]:
        """Call `run_texts`. GPT has no mask, so a text that is padded, or packed with others into a row, runs alone."""
        if any(
            options[name].get_seq_length() for name in ("cache", "past_key_values") if options.get(name) is not None
        ):
            raise ValueError("this model keeps no cache, so it needs the whole text in each call")
        if embeds is not None:
            ids = embeds.new_zeros(embeds.shape[:2], dtype=torch.long)
        if pos is None and (mask is None or mask.all()):
            return self.run_texts(ids, None, embeds)

        is_text = torch.ones_like(ids).bool() if mask is None else mask.bool()
        pos = is_text.cumsum(1) - 1 if pos is None else pos.expand_as(ids)
        outputs = [0 * state.repeat(*ids.shape, 1) for state in self.run_texts(ids[:1, :1], None, None)]
        for row, places in enumerate(is_text):
            places = places.nonzero()[:, 0]
            restarts = (pos[row, places].diff() != 1).nonzero()[:, 0] + 1  # as in transformers, these begin a new text
            for text in places.tensor_split(restarts.tolist() if mask is None else []):
                own = slice(row, row + 1), text
                if len(text):
                    states = self.run_texts(ids[own], pos[own], None if embeds is None else embeds[own])
                    for output, state in zip(outputs, states):
                        output[own] = state
        # Padding repeats the outputs of the token before it, so that generate also works with padding on the right.
        latest = (is_text * torch.arange(ids.size(1), device=ids.device)).cummax(1).values
        return [output.take_along_dim(latest[..., None], 1) for output in outputs]

    def if_asked(self, states: list[Tensor], options: dict[str, Any]) -> tuple[Tensor, ...] | None:
        return tuple(states) if options.get("output_hidden_states", self.config.output_hidden_states) else None

    @can_return_tuple  # type: ignore[untyped-decorator]
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> Any:
        *states, _ = self.run(input_ids, attention_mask, position_ids, inputs_embeds, options)
        return BaseModelOutput(states[-1], self.if_asked(states, options))


class NanoposForCausalLM(NanoposModel, GenerationMixin):  # type: ignore[misc]
    @can_return_tuple  # type: ignore[untyped-decorator]
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        **options: Any,
    ) -> Any:
        *states, logits = self.run(input_ids, attention_mask, position_ids, inputs_embeds, options)
        logits = logits[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]
        loss = None
        if labels is not None:
            if attention_mask is not None:  # padding neither predicts nor is predicted
                labels = labels.masked_fill((attention_mask == 0) | (attention_mask.cumsum(1) < 2), -100)
            loss = self.loss_function(logits.contiguous(), labels, self.config.vocab_size, **options)
        return CausalLMOutput(loss, logits, self.if_asked(states, options))

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> dict[str, Any]:
        """Give the whole text for each new token, since an encoding may keep more than transformers' cache can hold."""
        if options.get("inputs_embeds") is not None:
            raise ValueError("generate takes input_ids for this model, and no inputs_embeds")
        hidden_states = options.get("output_hidden_states")
        return {"input_ids": input_ids, "attention_mask": attention_mask, "output_hidden_states": hidden_states}

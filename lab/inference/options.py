"""The options of sample.py."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from data.errors import UserError
from data.text import read_text
from lab.inference.extend import METHODS
from lab.options import option
from lab.plugins import plugin_option


@dataclass(frozen=True)
class SampleOptions:
    prompt: str = option("", "the text to continue; an empty one starts a document")
    prompt_file: str = option("", "a file that holds the prompt", path=True)
    text_encoding: str = option("auto", "of the prompt file, as in cp1252")
    max_new_tokens: int = option(200, "tokens to draw")
    temperature: float = option(0.8, "0 is greedy")
    top_k: int = option(200, "draw from this many tokens; 0 means all")
    top_p: float = option(1.0, "draw from the tokens that hold this mass", high=1)
    seed: int = option(0, "of the draws", high=2**63)
    num_samples: int = option(1, "texts to make", low=1)
    extend: str = option("", f"past the training length: {', '.join(METHODS)} (default: crop, a quarter at a time)")
    device: str = option("auto", "cpu, cuda or mps")
    plugin: tuple[str, ...] = plugin_option()

    def idle(self) -> Iterator[str]:
        """Notices about options that change nothing."""
        reasons = {}
        if self.temperature == 0:
            reasons = dict.fromkeys(("top_k", "top_p", "seed"), "temperature 0 always takes the likeliest token")
        if not self.prompt_file:
            reasons["text_encoding"] = "it is that of --prompt_file"
        for key, reason in reasons.items():
            if getattr(self, key) != getattr(SampleOptions, key):
                yield f"--{key} does nothing here: {reason}."

    def read_prompt(self) -> str:
        if not self.prompt_file:
            return self.prompt
        if self.prompt:
            raise UserError("give either --prompt or --prompt_file, not both.")
        return "".join(read_text(Path(self.prompt_file), self.text_encoding))

"""Ways to run a trained model past its training length, with no retraining."""

import copy
import math
from dataclasses import dataclass, replace

import posenc
from lab.cli import UserError, nearest
from model import GPT

# Each method, and the option that it takes.
METHODS = {
    "plain": "",
    "crop": "stride",
    "window": "size",
    "linear": "factor",
    "ntk": "factor",
    "yarn": "factor",
    "llama3": "factor",
    "logn": "",
    "rerope": "size",
}
USUAL_METHODS = [name for name in METHODS if name != "rerope"]  # which has no fused kernel, and so runs on request


@dataclass(frozen=True)
class Extension:
    name: str = "plain"
    option: float = 0  # 0 means the default

    @classmethod
    def parse(cls, spec: str) -> "Extension":
        name, options = posenc.split_spec(spec)
        if name not in METHODS:
            raise UserError(
                f"unknown extension method {name!r}.{nearest(name, METHODS)} There are: {', '.join(METHODS)}"
            )
        key = METHODS[name]
        if options.keys() - {key} or "" in options:
            raise UserError(f"{name} takes {f'only the option {key}' if key else 'no options'}: {spec}")
        if not options:
            return cls(name)
        try:
            value = float(options[key]) if key == "factor" else int(options[key])
        except ValueError:
            value = 0
        if not 1 <= value < math.inf:
            raise UserError(f"{name}:{key} takes a {'' if key == 'factor' else 'whole '}number of at least 1: {spec}")
        return cls(name, value)

    def __str__(self) -> str:
        return f"{self.name}:{METHODS[self.name]}={self.option:g}" if self.option else self.name

    def apply(self, model: GPT, length: int) -> GPT:
        """A model that shares the weights and suits `length` tokens, or an EncodingError that says why there is none.

        The factor is fixed here, once for a sequence, so that the cache agrees with a full pass. `crop` changes the
        input, not the model. Where a method changes nothing, the model itself comes back.
        """
        config, encoding, L = model.config, model.posenc, model.config.block_size
        options, changed = encoding.options, config
        if METHODS[self.name] == "factor":
            posenc.require(
                "scaling" in options, f"{self.name} rescales positions, and {encoding.name} has no such scale"
            )
            posenc.require(
                options["scaling"] in ("none", self.name), f"the model already has {options['scaling']} scaling"
            )
            type(encoding)(config.shape, **options | {"scaling": self.name})  # refuses a scaling that it lacks
            if (factor := self.option or length / L) > 1:
                options = options | {"scaling": self.name, "factor": options["factor"] * factor}
                if "train_length" in options and encoding.options["scaling"] == "none":
                    options["train_length"] = max(options["train_length"], L)  # it may have trained on, longer
        elif self.name == "rerope":
            posenc.require("rerope" in options, f"rerope applies to rope, not to {encoding.name}")
            options = options | {"rerope": int(self.option) or L // 2}
        elif self.name == "window" and length > (self.option or L):
            changed = replace(config, window=int(self.option) or L)
        elif self.name == "logn":
            posenc.require(config.causal, "logn counts the keys before a query, which needs a causal mask")
            changed = replace(config, logn=length > L)
        extended = model
        if changed != config or options != encoding.options:
            extended = copy.copy(model)
            extended._modules = dict(model._modules)  # so that replacing the encoding leaves the original alone
            extended.config = replace(changed, posenc=posenc.join_spec(encoding.name, options))
            extended.posenc = posenc.build(extended.config.posenc, config.shape).to(model.embed.weight.device)
            extended.posenc.load_state_dict(encoding.state_dict(), assign=True)
        limit = extended.posenc.max_length
        posenc.require(self.name == "crop" or length <= limit, f"{encoding.name} has only {limit} positions")
        return extended

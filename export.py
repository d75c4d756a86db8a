"""Write a trained model as a folder that transformers loads with trust_remote_code=True, and that needs no nanopos.

python export.py out/rope --out_dir=exported
"""

import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.machinery import PathFinder
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import Any

from data.errors import UserError, notice
from data.files import ROOT, digest, write_text
from data.tokenizer import PATTERN, CharTokenizer, HubTokenizer, Tokenizer
from lab import checkpoint
from lab.cli import Parser, command, short_errors
from lab.device import using_device
from lab.folders import drafting, owning
from lab.options import checked, option
from lab.plugins import plugged_in, plugin_flags, plugin_option
from lab.provenance import read_code
from model import GPT
from settings import EXPERIMENT, Settings

WRAPPER = "modeling_nanopos"
CARD = """---
library_name: transformers
pipeline_tag: text-generation
---

# A language model trained with nanopos

Its positional encoding is `{config.posenc}`.
It was trained for {updates:,} updates at a length of {config.block_size:,} tokens:

    {command}

It runs the Python files in this folder, which need only torch and transformers 5. Read them before you trust them.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("path/to/this/folder", trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder", trust_remote_code=True)
ids = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=40)
print(tokenizer.decode(ids[0]))
```

Past the training length it applies no extension method. `generate` keeps no cache.
"""


@dataclass(frozen=True)
class ExportOptions:
    out_dir: str = option("", "the folder to write: a new one, or that of an earlier export", path=True)
    plugin: tuple[str, ...] = plugin_option()
    stale: checkpoint.Stale = checkpoint.stale_option()


def export(run: str | Path | None = None, **flags: Any) -> Path:
    """Export a run, and return the folder. The keywords are the script's flags, as in out_dir="exported"."""
    options = ExportOptions(**checked(ExportOptions, flags))
    if not options.out_dir:
        raise UserError("name the folder to write, as in --out_dir=exported.")
    if not find_spec("transformers"):
        raise UserError("an export needs another package: pip install transformers")
    folder = Path(options.out_dir)
    with plugged_in(options.plugin), using_device("cpu"), owning(folder, "export"), drafting(folder) as draft:
        saved = checkpoint.load(checkpoint.find(run))
        if "settings" not in saved:
            raise UserError("this is a model of transformers already. Give a run that nanopos has trained.")
        model, tokenizer = checkpoint.unpack(saved)
        if not model.config.causal:
            raise UserError("this model was trained with objective=mlm, and only a causal one can be exported.")
        if model.config.random_positions:
            raise UserError("this model reads random position ids (random_positions), and transformers gives it none.")
        stale_reason = checkpoint.check_model(saved, options.stale)

        write_code(options.plugin, draft)
        write_model(model, tokenizer, draft)
        training = training_command(Settings.from_stored(saved["settings"]))
        card = CARD.format(config=model.config, updates=saved["iter"], command=training)
        if stale_reason:
            card += f"\nThis model is stale: {stale_reason}.\n"
        write_card(card, folder, draft)
    notice(f"The model is in {folder}, whose README.md says how to load it.")
    return folder


def write_card(card: str, folder: Path, draft: Path) -> None:
    """Write README.md, unless the user has edited the folder's. A card ends with its own hash, which shows that."""
    name = "README.md"
    if (folder / name).exists():
        old_card, _, ending = (folder / name).read_text("utf-8", "replace").rpartition("\n<!-- ")
        if ending != f"{digest(old_card)} -->\n":
            shutil.copyfile(folder / name, draft / name)
            name = "README.new.md"
            notice(f"README.md may have your edits, so it is kept. The new card is {name}.")
    write_text(draft / name, f"{card}\n<!-- {digest(card)} -->\n")


def write_code(plugins: Sequence[str], folder: Path) -> None:
    sources = {"posenc": ROOT / "posenc.py", "model": ROOT / "model.py"}
    sources |= {f"plugin_{i}": Path(file) for i, file in enumerate(plugins, 1)}
    wrapper_code = relative_code(ROOT / "lab/wrapper.py") + "\n\n# transformers takes along what is imported here.\n"
    for name, path in sources.items():
        write_text(folder / f"{name}.py", relative_code(path))
        wrapper_code += f"from .{name} import __name__ as _\n"
    write_text(folder / f"{WRAPPER}.py", wrapper_code)


def write_model(model: GPT, tokenizer: Tokenizer, folder: Path) -> None:
    """Write the weights, the config and the tokenizer. A hub model's tokenizer comes with its own files."""
    from transformers import AutoTokenizer

    from lab.wrapper import NanoposConfig, NanoposForCausalLM

    files = tokenizer.files if isinstance(tokenizer, HubTokenizer) else {}
    if not files:
        convert_tokenizer(tokenizer).save_pretrained(folder)
    for name, text in (files and files | {"tokenizer.json": tokenizer.state()["json"]}).items():
        # The names come from a checkpoint, which may be someone else's.
        if not re.fullmatch(r"(additional_chat_templates/)?\w[\w.-]*\.(json|jinja)", name):
            raise UserError(f"the tokenizer of this run has a file with the unsafe name {name!r}.")
        write_text(folder / name, text)
    written = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    classes = {"AutoConfig": "NanoposConfig", "AutoModel": "NanoposModel", "AutoModelForCausalLM": "NanoposForCausalLM"}
    config = NanoposConfig(
        gpt=asdict(model.config),
        auto_map={auto: f"{WRAPPER}.{name}" for auto, name in classes.items()},
        vocab_size=model.config.vocab_size,
        hidden_size=model.config.n_embd,
        max_position_embeddings=model.config.block_size,  # lm-eval's default context. It is no limit.
        num_hidden_layers=model.config.n_layer,
        num_attention_heads=model.config.n_head,
        **{key: getattr(written, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
    )
    wrapper = NanoposForCausalLM(config)
    wrapper.gpt.load_state_dict(wrapper.gpt.state_dict() | model.state_dict())
    # Safetensors cannot store tied weights.
    weights = {name: tensor.clone() for name, tensor in wrapper.state_dict().items()}
    wrapper.save_pretrained(folder, state_dict=weights)
    if "generation_config.json" in files:  # that file names the tokens at which the source model stops
        write_text(folder / "generation_config.json", files["generation_config.json"])


def training_command(settings: Settings) -> str:
    inherited = ("tokenizer", "vocab_size") if settings.inherits else ()
    overrides = settings.overrides(key for key in EXPERIMENT if key not in inherited)
    return command("train", *(f"--{key}={value}" for key, value in overrides.items()), *plugin_flags(settings.plugin))


def convert_tokenizer(ours: Tokenizer) -> Any:
    import tokenizers
    from tokenizers import decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if isinstance(ours, HubTokenizer):
        theirs = tokenizers.Tokenizer.from_str(ours.state()["json"])
    elif isinstance(ours, CharTokenizer):
        ids = {char: i for i, char in enumerate(ours.chars)}
        # Naming an unknown token that the vocabulary lacks makes a new character an error, and not a silent gap.
        theirs = tokenizers.Tokenizer(models.BPE(ids, [], unk_token="for a character outside the char vocabulary"))
        theirs.decoder = decoders.Fuse()
    else:  # the tokens are bytes, and any merges of them
        letters = bytes_to_unicode()
        ids = {token.decode("latin-1").translate(letters): i for i, token in enumerate(ours.vocab[:-1])}
        cuts = ((token[:i], token[i:]) for token in ids for i in range(1, len(token)))
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        theirs = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=True))
        words = pre_tokenizers.Split(tokenizers.Regex(PATTERN), "isolated")
        as_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        theirs.pre_tokenizer = pre_tokenizers.Sequence([words, as_letters])
        theirs.decoder = decoders.ByteLevel()
    eot = theirs.id_to_token(ours.eot) or "<|endoftext|>"  # a new token gets the next id, which is that of our eot
    # Its name in a text is ordinary text, as in ours. But lm-eval encodes it, which too few characters cannot.
    can_spell = not isinstance(ours, CharTokenizer) or set(eot) <= set(ours.chars)
    return PreTrainedTokenizerFast(
        tokenizer_object=theirs,
        bos_token=eot,
        eos_token=eot,
        pad_token=eot,
        padding_side="left",
        split_special_tokens=can_spell,
    )


def relative_code(path: Path) -> str:
    """Return a file's code, changed to import model.py and posenc.py from beside it."""
    code = decode_source(path.read_bytes())
    code = re.sub(r"(?m)^( *)from (?:nanopos\.)?(model|posenc) import", r"\1from .\2 import", code)
    code = re.sub(r"(?m)^( *)(?:from nanopos )?import (?=(model|posenc)( as \w+)? *(#|$))", r"\1from . import ", code)
    code = re.sub(r"(?m)^( *)import nanopos\.(?=(model|posenc) as \w+ *(#|$))", r"\1from . import ", code)
    _, imported = read_code(code.encode())
    for name in filter(None, (module.partition(".")[0] for module in imported)):
        if name == "nanopos" or PathFinder.find_spec(name, [str(ROOT), str(path.parent.absolute())]):
            raise UserError(
                f"{path} imports {name} in a way that an export cannot keep. Of your own files and ours, it may import "
                "only model and posenc, each on a line of its own, as in `from nanopos import posenc`."
            )
    return code


def main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        parser = Parser("export", __doc__, ExportOptions)
        parser.add_run()
        export(**parser.read(argv))


if __name__ == "__main__":
    main()

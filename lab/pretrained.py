"""GPT-2, Llama and Pythia models from Hugging Face, loaded into our own GPT. Needs no transformers."""

import json
import pickle
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from data.errors import UserError
from data.tokenizer import HubTokenizer, Tokenizer
from lab.architectures import Json, convert_config, convert_weight
from model import GPT

Files = Callable[[str], Path | None]  # a file of the model by name, or None if it has none


def load_pretrained(name_or_folder: str) -> tuple[GPT, Tokenizer]:
    """The model, in float32 and eval mode, and its tokenizer. `name_or_folder` is a folder or owner/name[@revision]."""
    if missing := [package for package in ("safetensors", "tokenizers") if find_spec(package) is None]:
        raise UserError(f"pretrained models need the `pretrained` extra: pip install {' '.join(missing)}")
    files = find_files(name_or_folder)

    def need(name: str) -> Path:
        if (path := files(name)) is None:
            raise UserError(f"{name_or_folder} has no {name}. Save the model and its tokenizer with save_pretrained.")
        return path

    # All that can be refused from the small files is, before the weights are downloaded.
    theirs = read_json(need("config.json"))
    config = convert_config(theirs, name_or_folder)
    eot = start_token(theirs, name_or_folder)
    tokenizer = HubTokenizer(tokenizer_json(need("tokenizer.json"), files("tokenizer_config.json")), eot)

    weights: dict[str, Tensor] = {}
    for shard in shard_names(files):
        for key, tensor in read_tensors(need(shard)):
            for name, weight in convert_weight(key, tensor, theirs["model_type"], config):
                # A copy, which no later change to the file can reach.
                weights[name] = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if config.tie_embeddings and "head.weight" in weights:  # some files hold a tied matrix twice, or as the head alone
        weights.setdefault("embed.weight", weights["head.weight"])
        config.tie_embeddings = torch.equal(weights["embed.weight"], weights["head.weight"])
        if config.tie_embeddings:
            del weights["head.weight"]
    if "layout=half" in config.posenc:
        weights["posenc.layout_half"] = torch.ones((), dtype=torch.uint8)
    try:
        return GPT.from_weights(config, weights).eval(), tokenizer
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:300]
        raise UserError(f"the weights of {name_or_folder} do not fit its config.json. {detail}") from None


def start_token(theirs: Json, name: str) -> int:
    for key in ("bos_token_id", "eos_token_id"):
        token = theirs.get(key)
        if isinstance(token, int) and 0 <= token < theirs["vocab_size"]:
            return token
    raise UserError(f"the config.json of {name} needs a bos_token_id or eos_token_id to start a text.")


def tokenizer_json(path: Path, config_path: Path | None) -> str:
    """For the class LlamaTokenizer, transformers replaces the file's way of adding spaces, and so does this."""
    config = read_json(config_path) if config_path else {}
    if config.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast"):
        return path.read_text("utf-8", "replace")
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
    tokenizer = read_json(path)
    tokenizer["normalizer"] = None
    tokenizer["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    tokenizer["model"] |= {"byte_fallback": True, "unk_token": None}
    return json.dumps(tokenizer, ensure_ascii=False)


def shard_names(files: Files) -> list[str]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if files(name):
            return [name]
        if index := files(f"{name}.index.json"):
            return sorted(set(read_json(index).get("weight_map", {}).values()))
    return ["model.safetensors"]


def find_files(name: str) -> Files:
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return lambda file: folder / file if (folder / file).is_file() else None

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repo, _, revision = name.partition("@")

    def fetch(file: str) -> Path | None:
        try:
            cached = try_to_load_from_cache(repo, file, revision=revision or None)
            if cached is not None:  # a path, or a note that there is no such file
                return Path(cached) if isinstance(cached, str) else None
            return Path(hf_hub_download(repo, file, revision=revision or None))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.RevisionNotFoundError:
            raise UserError(f"{repo} has no revision {revision!r}. Its page on Hugging Face lists them.") from None
        except errors.GatedRepoError:
            raise UserError(f"{name} is gated. Accept its terms on Hugging Face, then run: hf auth login") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise UserError(
                f"{name!r} is neither a folder nor a model on Hugging Face. "
                "Check the name, as in hf:openai-community/gpt2; a private model needs: hf auth login"
            ) from None
        except Exception as error:  # the Hub client's errors share no base class
            raise UserError(
                f"cannot get {file} of {name} from Hugging Face ({type(error).__name__}). "
                "Check the name, the connection and the disk, or give a folder that holds the model."
            ) from None

    return fetch


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a JSON object. Download the model again.")
    return content


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    from safetensors import SafetensorError, safe_open

    try:
        if path.suffix == ".bin":  # which many of Pythia's revisions have alone
            yield from torch.load(path, map_location="cpu", weights_only=True).items()
            return
        with safe_open(path, "pt") as file:
            keys = file.keys()
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError):
        raise UserError(f"{path} is damaged, or holds more than tensors. Download the model again.") from None
    for key in keys:
        with safe_open(path, "pt") as file:  # mapped anew, so that the file's pages never add up beside the weights
            yield key, file.get_tensor(key)

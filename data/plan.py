"""From the options to the files that each side is made of. Cheap, so it runs also when the tokens are cached."""

from dataclasses import dataclass, field
from pathlib import Path

from data.documents import DEFAULT_KEY
from data.errors import UserError
from data.layout import scored_files, training_layout, validation_files
from data.notes import Notes, relative_names
from data.pretokenized import GPT2_VOCAB_SIZES, TokenFiles, find_tokens
from data.sources import find_files, is_built_in
from data.tokenizer import Tokenizer

DEFAULT_VOCAB_SIZE = 1024


@dataclass(frozen=True)
class Request:
    """The arguments of `prepare`."""

    data: str
    val_data: str
    tokenizer: str | Tokenizer
    vocab_size: int
    text_key: str
    text_encoding: str
    held_out: bool
    separator: str
    join: bool
    rules: int


@dataclass
class Plan:
    request: Request
    names: dict[Path, Path]  # what notes call each file
    text: list[Path] = field(default_factory=list)  # --data is text or tokens
    tokens: TokenFiles | None = None
    val_text: list[Path] = field(default_factory=list)  # and so is a validation set that is given apart from it
    val_tokens: TokenFiles | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def val_files(self) -> list[Path]:
        return self.val_tokens.files if self.val_tokens else self.val_text

    @property
    def own_split(self) -> bool:
        return not self.request.held_out and bool(self.tokens or self.val_files)


def make_plan(request: Request) -> Plan:
    files, hidden_count = find_files(request.data)
    val_files: list[Path] = []
    if request.val_data and not request.held_out:
        val_files, hidden_val_count = find_files(request.val_data, "--val_data")
        hidden_count += hidden_val_count
    plan = Plan(request, relative_names(val_files) | relative_names(files))
    notes = Notes(plan.names)
    if hidden_count:
        notes.add(f"skipped {hidden_count:,} hidden file(s) or folder(s)")
    if request.val_data and request.held_out:
        notes.add("--val_data did nothing: all of --data is held out")

    plan.tokens = find_tokens(files)
    if plan.tokens:
        _check_tokens(request, plan.tokens, files, notes)
    elif request.rules == 1 or is_built_in(request.data):
        plan.text = files
    elif request.held_out:
        plan.text = scored_files(files, notes)
    else:
        layout = training_layout(files, bool(val_files), request.text_key, request.text_encoding, notes)
        plan.text = layout.train
        plan.val_text = layout.val

    if val_files:
        notes.add(f"your own split is used. Validation set: --val_data={request.val_data}")
        plan.val_tokens = find_tokens(val_files)
        if plan.val_tokens:
            _check_ids(request, plan.val_tokens, notes)
        else:
            plan.val_text = validation_files(val_files, notes)
    elif plan.tokens and plan.own_split:
        notes.add("your own split is used. Validation set, by name", *plan.tokens.val)
    if not plan.tokens and request.tokenizer in ("byte", "char", "gpt2") and request.vocab_size != DEFAULT_VOCAB_SIZE:
        notes.add(f"--vocab_size={request.vocab_size} did nothing: it is for --tokenizer=bpe")
    plan.notes = notes.lines()
    return plan


def _check_tokens(request: Request, tokens: TokenFiles, files: list[Path], notes: Notes) -> None:
    _check_ids(request, tokens, notes)
    used = set(tokens.files)
    others = [path for path in files if path not in used]
    if others:
        notes.add("left out, since there are token files", *others)

    is_given = {
        "--tokenizer": isinstance(request.tokenizer, str) and request.tokenizer != "bpe",
        "--vocab_size": isinstance(request.tokenizer, str) and request.vocab_size != DEFAULT_VOCAB_SIZE,
    }
    if not request.val_data:
        is_given["--text_key"] = request.text_key != DEFAULT_KEY
        is_given["--text_encoding"] = request.text_encoding != "auto"
        is_given["--separator"] = bool(request.separator)
        is_given["--join"] = request.join
    unused = [flag for flag, given in is_given.items() if given]
    if unused:
        notes.add(f"{' and '.join(unused)} did nothing: token files bring their own vocabulary and documents")


def _check_ids(request: Request, tokens: TokenFiles, notes: Notes) -> None:
    """Bare ids do not say which tokenizer made them."""
    largest = tokens.largest_unexplained_id()
    if largest is None:
        return
    names_own_vocabulary = (
        request.tokenizer in ("bpe", "char", "byte")
        and request.vocab_size not in (DEFAULT_VOCAB_SIZE, *GPT2_VOCAB_SIZES)
        and largest < request.vocab_size
    )
    if names_own_vocabulary and request.rules > 1:
        raise UserError(
            f"{tokens.files[0]} seems to hold the ids of your own tokenizer (--vocab_size={request.vocab_size}, ids up "
            f"to {largest:,}). Samples, probes and bits per byte need each token's text, which the file does not have: "
            "point --data at the text, or pass --tokenizer=gpt2 if the ids are GPT-2's"
        )
    notes.add(
        f"the token files have no meta.pkl, so their ids (seen up to {largest:,}) are assumed to be GPT-2's 50,257. "
        "If another tokenizer made them, samples, probes and bits per byte mean nothing: point --data at the text"
    )

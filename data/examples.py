"""This module turns examples with an answer into tokens. They come from a registered task or from files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tasks
from data.corpus import Corpus, HeldOut, Split, write_split
from data.errors import UserError
from data.files import cache_dir, digest, waiting_for
from data.overlap import shared_tokens
from data.reading.documents import file_format, read_values
from data.reading.sources import find_files
from data.tokenizer import Tokenizer
from tasks import Example

IGNORE = -100  # a target that is not scored
VALIDATION_EXAMPLES = 512
VALIDATION_STREAM, TEST_STREAM = [0, 0, 3], [0, 0, 4]  # no seed and step of training give these random numbers
Window = tuple[NDArray[np.int64], ...]  # a window has inputs and targets of one length, and perhaps position ids


def encode(example: Example, tokenizer: Tokenizer) -> Window:
    """Return an example's tokens, with targets at its answer alone. They start as a prompt of sample.py does."""
    if not (isinstance(example, Example) and all(isinstance(text, str) and text for text in example[:2])):
        raise UserError(f"an example must be a tasks.Example with a prompt and an answer, not {str(example)[:200]}.")
    prompt, answer = tokenizer.encode(example.prompt), tokenizer.encode(example.answer)
    inputs = np.array(prompt + answer, np.int64)
    targets = np.array([IGNORE] * (len(prompt) - 1) + answer + [tokenizer.eot], np.int64)
    positions, scored = np.array(example.positions, np.int64), np.array(example.scored, np.int64)
    if (positions.size or scored.size) and len(inputs) != len(example.prompt + example.answer):
        raise UserError("an example with positions or scored places needs one token for each character. Keep to ASCII.")
    if (
        len(positions) not in (0, len(inputs))
        or (positions < 0).any()
        or ((scored < 0) | (scored >= len(answer))).any()
    ):
        raise UserError(f"an example needs an id from 0 up for each character, and places in its answer: {example}")
    if scored.size:
        targets = np.where(np.isin(np.arange(len(inputs)), scored + len(prompt) - 1), targets, IGNORE)
    return (inputs, targets, positions) if positions.size else (inputs, targets)


@dataclass
class Examples:
    """These are a run's examples. A task makes them afresh, with sizes from 1 to `size`. Files give two fixed lists."""

    name: str  # this is the task's name, and is empty for examples from files
    size: int
    tokenizer: Tokenizer
    train: Sequence[Window] = ()
    val: Sequence[tuple[int, Window]] = ()  # each validation example comes with its size

    def make(self, rng: np.random.Generator, size: int, name: str = "") -> Window:
        try:
            return encode(tasks.TASKS[name or self.name](rng, size), self.tokenizer)
        except ValueError as error:
            raise UserError(f"the task {name or self.name} fails at size {size}: {error}.") from None

    def draw(self, rng: np.random.Generator, count: int, length: int) -> Window:
        """Return a batch (count, length), with one example in each row and then padding that is not scored."""
        if self.name:
            drawn = [self.make(rng, int(size)) for size in rng.integers(1, self.size + 1, count)]
        else:
            drawn = [self.train[index] for index in rng.integers(len(self.train), size=count)]
        refuse_too_long(drawn, length)
        batch = np.zeros((max(map(len, drawn)), count, length), np.int64)
        batch[1] = IGNORE
        batch[2:] = np.arange(length)  # an example with no position ids of its own gets consecutive ones
        for row, window in enumerate(drawn):
            batch[: len(window), row, : len(window[0])] = window
            batch[2:, row, len(window[0]) :] = 0
        return tuple(batch)

    def tests(self, size: int, count: int) -> Iterator[tuple[str, list[Window]]]:
        """Yield the test examples of one size: those of the task, and then those of each of its variants by name."""
        if not self.name:
            yield "", [window for own_size, window in self.val if own_size == size]
        for name in tasks.TASKS:
            task, _, variant = name.partition("/")
            if task == self.name:
                rng = np.random.default_rng([*TEST_STREAM, size])
                yield variant, [self.make(rng, size, name) for _ in range(count)]

    @property
    def usual_sizes(self) -> list[int]:
        sizes = [max(1, self.size * times // 2) for times in (1, 2, 4, 8)] if self.name else dict(self.val)
        return sorted(set(sizes))

    def without(self, trained: Iterable[Split], notes: list[str]) -> tuple["Examples", HeldOut]:
        """Leave out the held-out examples whose answers were trained on. Return the rest, also as documents."""
        windows = [window for _, window in self.val]
        if self.name:  # a task's examples are all made afresh, so none is left out
            trained = ()
        is_shared = shared_tokens(as_documents(windows, self.tokenizer), trained)
        ends = np.cumsum([1 + len(inputs) for inputs, *_ in windows])
        # The eot that ends an answer is not counted.
        answer_lengths = [np.sum(targets != IGNORE) - 1 for _, targets, *_ in windows]
        kept = [each for each, end, n in zip(self.val, ends, answer_lengths) if not is_shared[end - n : end].any()]
        if not kept:
            raise UserError(
                "all the held-out examples were trained on. Give others, as --val_data or to eval.py as --data."
            )
        cut_share = 1 - len(kept) / len(self.val)
        if cut_share:
            notes.append(f"{cut_share:.2%} of the held-out examples were trained on, and are not scored")
        tokens = as_documents((window for _, window in kept), self.tokenizer)
        return replace(self, val=kept), HeldOut(tokens, self.tokenizer.eot, cut_share)


def refuse_too_long(windows: Sequence[Window], block_size: int) -> None:
    if too_long := [len(inputs) for inputs, *_ in windows if len(inputs) > block_size]:
        raise UserError(
            f"{len(too_long):,} of {len(windows):,} examples do not fit block_size={block_size}, and none is ever cut. "
            f"Raise it to {max(too_long):,}, or train on smaller examples."
        )


def as_documents(windows: Iterable[Window], tokenizer: Tokenizer) -> NDArray[np.uint32]:
    return np.concatenate([np.insert(inputs, 0, tokenizer.eot) for inputs, *_ in windows]).astype(np.uint32)


def read_examples(data: str, tokenizer: Tokenizer, keys: tuple[str, str], encoding: str) -> list[tuple[int, Window]]:
    """Read the records of some files, each with its size: its field `length`, or else the length of its prompt."""
    examples = []
    for path in find_files(data):
        kind = file_format(path, keys[0], encoding)
        if kind == "text":
            raise UserError(f"{path} has no records with {keys[0]!r}. --answer_key needs JSONL, CSV or Parquet.")
        prompts, answers = (list(read_values(path, kind, key, encoding)) for key in keys)
        sizes: list[Any] = []
        try:
            sizes.extend(read_values(path, kind, "length", encoding))
        except UserError:
            if sizes:  # some of the records have a length, so all must
                raise
            sizes = [len(str(prompt)) for prompt in prompts]
        if not len(prompts) == len(answers) == len(sizes) or not all(str(size).isdecimal() for size in sizes):
            raise UserError(f"each record of {path} needs a prompt, an answer, and any `length` as a whole number.")
        for size, *texts in zip(sizes, prompts, answers):
            words: list[Any] = [str(text) if type(text) is int else text for text in texts]
            examples.append((int(size), encode(Example(*words), tokenizer)))
    if not examples:
        raise UserError(f"{data} has no records. Give a file with some examples.")
    return examples


def open_examples(
    data: str, val_data: str, size: int, keys: tuple[str, str], encoding: str, tokenizer: Tokenizer
) -> Corpus:
    """Return the corpus of `task:NAME`, or of files. Its fingerprint changes when the task's function does."""
    if data.startswith("task:"):
        examples = Examples(data.removeprefix("task:"), size, tokenizer)
        if examples.name not in tasks.TASKS:
            raise UserError(f"there is no {data}. Give its file as --plugin, or choose from: {', '.join(tasks.TASKS)}")
        if val_data:
            raise UserError("a task makes its own validation examples. Leave --val_data out.")
        rng = np.random.default_rng(VALIDATION_STREAM)
        sizes = np.linspace(1, size, VALIDATION_EXAMPLES).round().astype(int).tolist()
        examples.val = [(each, examples.make(rng, each)) for each in sizes]
        note = f"the examples of {data} are made afresh, with sizes from 1 to {size}"
    elif not val_data:
        raise UserError("--answer_key needs held-out examples too. Give them as --val_data.")
    else:
        train = [window for _, window in read_examples(data, tokenizer, keys, encoding)]
        examples = Examples("", 0, tokenizer, train, read_examples(val_data, tokenizer, keys, encoding))
        note = f"read {len(train):,} examples to train on, and {len(examples.val):,} to test"

    val = [window for _, window in examples.val]
    fingerprint = digest(
        [[[part.tolist() for part in window] for window in (*examples.train, *val)], tokenizer.state()]
    )
    folder = cache_dir() / "examples"
    with waiting_for(folder):  # the rule for leaks reads training text from a file
        blocks = [as_documents(examples.train, tokenizer)] if examples.train else []
        split = write_split(folder / f"{fingerprint}.bin", tokenizer, blocks)
    notes = [f"{note}, such as {tokenizer.decode(val[-1][0].tolist())[:80]!r}"]
    return Corpus(split, HeldOut(as_documents(val, tokenizer), tokenizer.eot), tokenizer, fingerprint, notes, examples)

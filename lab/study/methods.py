"""A study's methods, as a paragraph for a paper. It says only what the study did."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from lab.probes.headline import SHUFFLE
from lab.probes.styles import display_name
from lab.settings import EXPERIMENT, PASSES, Settings
from lab.study.answer import listed
from lab.study.grid import Study
from lab.study.results import Arm

WORDS = {
    "causal": "next-token prediction",
    "mlm": "masked language modelling",
    "muon": "Muon (AdamW for all but the blocks' matrices)",
    "adamw": "AdamW",
    "bpe": "BPE",
    "gpt2": "GPT-2's BPE",
    "char": "characters",
    "byte": "bytes",
    "sotu": "the State of the Union addresses",
    "code": "the Python source of SymPy 1.14.0",
    "recall": "a synthetic copying task",
}
DESCRIBED = (  # the settings that have a sentence
    *("posenc", "n_layer", "n_embd", "n_head", "init_from", "objective", "data", "tokenizer", "vocab_size", "seed"),
    *("max_iters", *PASSES, "block_size", "optimizer", "learning_rate", "warmup_iters", "decay_share", "scaffold"),
)


def either(values: Iterable[object]) -> str:
    """'64', or '64 or 128' where the arms differ."""
    return listed(dict.fromkeys(f"{value:,}" if type(value) is int else value for value in values), "or")


def setting(arms: list[Arm], key: str) -> str:
    values = [getattr(arm.settings, key) for arm in arms]
    return either("none" if value == "" else value for value in values)


def choice(arms: list[Arm], key: str) -> str:
    values = [getattr(arm.settings, key) for arm in arms]
    return either(value if key == "data" and Path(value).exists() else WORDS.get(value, value) for value in values)


def methods(study: Study, arms: list[Arm], parameters: dict[str, int]) -> str:
    return " ".join([*models(arms, parameters), *training(study, arms), *evaluation(arms), *statistics(arms)])


def models(arms: list[Arm], parameters: dict[str, int]) -> Iterator[str]:
    encodings = dict.fromkeys(display_name(arm.settings.posenc) for arm in arms)
    shape = f"depth {setting(arms, 'n_layer')}, width {setting(arms, 'n_embd')}, {setting(arms, 'n_head')} heads"
    if parameters:
        extremes = dict.fromkeys([min(parameters.values()), max(parameters.values())])
        shape += f"; {' to '.join(f'{count:,}' for count in extremes)} parameters"
    yield f"We trained transformers ({shape}) with nanopos, with these positional encodings: {listed(encodings)}."
    if axes := arms[0].coordinates:
        crossed = listed(f"{axis} ({setting(arms, axis)})" for axis in axes)
        yield f"Each was trained at every value of {crossed}."
    if any(arm.settings.inherits for arm in arms):
        yield f"Training started from {setting(arms, 'init_from')}."


def training(study: Study, arms: list[Arm]) -> Iterator[str]:
    tokenizers = [arm.outcomes[0].job.experiment.corpus.tokenizer for arm in arms]
    kinds = either(WORDS.get(tokenizer.name, tokenizer.name) for tokenizer in tokenizers)
    vocabulary = either(tokenizer.vocab_size for tokenizer in tokenizers)
    yield (
        f"The objective was {choice(arms, 'objective')} on {choice(arms, 'data')}, tokenized as {kinds} with a "
        f"vocabulary of {vocabulary}."
    )
    yield (
        f"Models were trained for {setting(arms, 'max_iters')} updates on batches of {setting(arms, 'step_sequences')} "
        f"sequences of {setting(arms, 'block_size')} tokens, using {choice(arms, 'optimizer')} with a peak learning "
        f"rate of {setting(arms, 'learning_rate')}, {setting(arms, 'warmup_iters')} warm-up updates and a linear decay "
        f"over the last {either(f'{arm.settings.decay_share:.0%}' for arm in arms)} of training."
    )
    if study.tunes:
        tried = listed(sorted({run.learning_rate for run in study.runs}))
        yield f"Learning rates were chosen from {tried} on one half of the held-out text; results are on the other."
    if any(arm.settings.scaffold for arm in arms):
        yield (
            "To help them learn to copy, the first head was given the previous token's value, fading to nothing over "
            f"the first {either(f'{arm.settings.scaffold:.0%}' for arm in arms)} of the updates."
        )
    if scrambles := [arm.settings.scramble for arm in arms if arm.settings.scramble != "none"]:
        yield (
            f"With scramble={either(scrambles)}, each training sequence was reordered by whole words or sentences; "
            "held-out text kept its order."
        )
    if changed := [f"{key}={setting(arms, key)}" for key in other_changes(arms)]:
        yield f"All other settings had their defaults, except {listed(changed)}."


def other_changes(arms: list[Arm]) -> Iterator[str]:
    """The settings that no sentence covers, and that some arm has off its default."""
    defaults = [Settings.of(optimizer=arm.settings.optimizer) for arm in arms]
    for key in EXPERIMENT:
        is_changed = any(getattr(arm.settings, key) != getattr(usual, key) for arm, usual in zip(arms, defaults))
        if is_changed and key not in (*DESCRIBED, *arms[0].coordinates):
            yield key


def evaluation(arms: list[Arm]) -> Iterator[str]:
    if lengths := sorted({x for arm in arms for x in arm.select("length")["x"]}):
        span = " to ".join(f"{length:,}" for length in dict.fromkeys([lengths[0], lengths[-1]]))
        yield f"Loss was measured on fixed held-out tokens, the same ones at every context length ({span} tokens)."
    if any(len(arm.by_seed(SHUFFLE)) for arm in arms):
        yield (
            "Sensitivity to word order is the rise in a word's loss when the words of its context are shuffled, "
            "except for the nearest and the first."
        )
    if any(len(arm.by_x("recall")) for arm in arms):
        yield "Recall was measured on a span that had been planted earlier in the context, at a range of distances."
    if any(len(arm.by_x("hits")) for arm in arms):
        yield "Use of far context is the loss saved, over a truncated context, on tokens that repeat a rare bigram."


def statistics(arms: list[Arm]) -> Iterator[str]:
    seeds = either(len(arm.chosen) for arm in arms)
    if seeds == "1":
        yield "Each configuration was trained with one seed, so differences have no confidence intervals."
    else:
        within = ", within each combination of the other settings" if arms[0].level else ""
        yield (
            f"Values are means over {seeds} seeds. A seed fixes the batches and the shared initial weights across "
            f"encodings, so differences are paired by seed{within}, and given with 95% t intervals that are not "
            "corrected for multiple comparisons."
        )
    if lost := sum(len(arm.chosen) - len(arm.finished) for arm in arms):
        yield f"{lost} run(s) diverged or failed, and are left out."

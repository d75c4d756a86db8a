"""The probe `position`: the loss along one long window, in stretches that end at x."""

from collections.abc import Iterator

from data.loader import IGNORE, Ids
from lab.inference.extend import Extension
from lab.inference.scoring import Floats
from lab.probes.inputs import ProbeInput
from lab.probes.rows import Row
from posenc import EncodingError

NO_CROP = "crop has no long window; the length probe measures it"


def position(probe: ProbeInput) -> Iterator[Row]:
    ends = stretch_ends(probe.block_size, max(probe.lengths))
    spans = probe.spans(probe.samples, probe.reach, apart=probe.reach)
    inputs, targets = spans.examples(probe.model)
    for extension in probe.extensions:
        size, why_shorter = longest_window(probe, extension)
        if size:
            windows = list(zip(inputs[:, :size], targets[:, :size]))
            losses = probe.score(windows, extension.apply(probe.model, size))
        for start, end in zip([0, *ends], ends):
            if end > size:
                yield Row("position", str(extension), end, note=why_shorter)
            else:
                stretches = [stretch(*window, start, end) for window in zip(losses, targets)]
                yield spans.row("position", extension, end, stretches)


def stretch_ends(block_size: int, longest: int) -> list[int]:
    """Doublings up to the training length, and half doublings past it."""
    exponents = [-3, -2, -1, *(k / 2 for k in range(2 * longest.bit_length()))]
    return sorted({min(longest, max(1, round(block_size * 2**exponent))) for exponent in exponents})


def longest_window(probe: ProbeInput, extension: Extension) -> tuple[int, str]:
    """What the method can score, and why no more. An encoding that ends with its table still has the first part."""
    if extension.name == "crop":
        return 0, NO_CROP
    wanted = max(probe.lengths)
    why_shorter = ""
    for size in (wanted, min(wanted, probe.block_size)):
        try:
            extension.apply(probe.model, size)
            return size, why_shorter
        except EncodingError as error:
            why_shorter = str(error)
    return 0, why_shorter


def stretch(losses: Floats, targets: Ids, start: int, end: int) -> Floats:
    """The losses in slots start..end. There is one for each target that is scored."""
    is_scored = targets != IGNORE
    return losses[is_scored[:start].sum() : is_scored[:end].sum()]

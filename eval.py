"""Measure how a trained model uses position: a table, eval.json and figures. The checkpoint is never changed.

python eval.py out/rope
python eval.py out/rope --probes=length --lengths=128,512,4096 --extend=plain,yarn
python eval.py out/rope --text "dog bites man" "man bites dog"
python eval.py config/pretrained.py
"""

import argparse
import shlex
import sys
from os.path import expanduser

from lab.cli import Parser, UserError, number, say, short_errors
from lab.probes.options import PROBES, add_probe_flags
from lab.settings import Settings, folder_name, read_config


def parse(argv: list[str]) -> list[argparse.Namespace]:
    """One call, or those that a config file lists."""
    parser = Parser("eval", __doc__)
    add = parser.add_argument
    add("run", nargs="?", metavar="RUN", help="a run folder, a checkpoint or hf:owner/name (default: the latest run)")
    add_probe_flags(parser)
    add("--reach", type=number(int, 1), help="the context that each target has; the same reach gives the same targets")
    add("--text", nargs="+", default=[], help="score these texts; alone, it runs no other probe")
    add("--data", help="probe other text, all of which counts as held out")
    add("--text_key", help="as in train.py")
    add("--text_encoding", help="as in train.py")
    add("--half", action="store_true", help="probe half of the text, and give the loss on the other half as `tuning`")
    add("--batch_size", type=number(int, 1), help="windows of the training length in one pass; it changes no result")
    add("--device", default="auto", help="cpu, cuda or mps (default: auto)")
    add("--out_dir", type=expanduser, help="the folder for the results (default: eval/ in the run folder)")
    add("--json", action="store_true", help="print this call's rows as JSON instead of tables")
    add("--no_figures", action="store_true", help="draw no curves")
    args = parser.read(argv)
    if not all(text.strip() for text in args.text):
        raise UserError("--text needs some words.")
    if not (args.run or "").endswith(".py"):
        return [args]
    calls, flags = read_config(args.run).get("calls"), [word for word in argv if word != args.run]
    if not isinstance(calls, list):
        raise UserError(f"{args.run} has no list `calls` of eval.py's arguments. Give a run folder.")
    return [call for line in calls for call in parse([*shlex.split(line), *flags])]


if __name__ == "__main__":  # before torch's import, so that --help and a bad flag answer at once
    with short_errors():
        CALLS = parse(sys.argv[1:])

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path

from tqdm import tqdm

from data.corpus import Tokens
from data.errors import DataError
from data.tokenizer import Tokenizer
from lab import checkpoint, folder
from lab.device import choose_device, out_of_memory
from lab.experiment import load_corpus
from lab.extend import USUAL_METHODS, Extension
from lab.files import write_json, write_text
from lab.probes.length import chunked
from lab.probes.order import own_texts
from lab.probes.rows import Row, merge, read_results, tables, to_csv, to_json
from lab.probes.run import choose_lengths, run_probe, usual_lengths
from lab.probes.subject import Subject, halves, longest
from model import GPT


def held_out_text(
    args: argparse.Namespace, saved: checkpoint.Checkpoint, tokenizer: Tokenizer
) -> tuple[list[Tokens], str]:
    """The documents to probe, and a name for them unless they are the run's own."""
    trained = Settings(**saved.get("settings", {}))
    s = replace(
        trained, **{key: value for key in ("data", "text_key", "text_encoding") if (value := getattr(args, key))}
    )
    if Path(s.data).name == Path(trained.data).name:  # the training text, perhaps moved: only its held-out part counts
        try:
            corpus = load_corpus(s, tokenizer)
        except DataError as error:
            raise UserError(f"{error}\nThe run was trained on {trained.data}; --data says where that is now.") from None
        if corpus.fingerprint == saved.get("data_fingerprint", corpus.fingerprint):
            return corpus.val.documents(), ""
        if not args.data:
            raise UserError(f"{s.data} has changed since training. Restore it, or name the text to probe with --data.")
    corpus = load_corpus(s, tokenizer, held_out=True)
    return corpus.val.documents(), f"{folder_name([Path(s.data).name], {})}-{corpus.fingerprint[:6]}"


def results_folder(run: str) -> Path:
    if checkpoint.is_pretrained(run):
        return Path("out", folder_name(["hf", run.removeprefix("hf:").replace("/", "--")], {}), "eval")
    path = Path(run)
    return path / "eval" if path.is_dir() else path.with_name("eval" if path.name == "ckpt.pt" else f"{path.stem}-eval")


def weights_hash(model: GPT) -> str:
    sha = hashlib.sha256()
    for parameter in model.parameters():
        sha.update(parameter.detach().contiguous().numpy().data)
    return sha.hexdigest()[:12]


def measure(args: argparse.Namespace, subject: Subject, probes: list[str], out: Path) -> list[Row]:
    rows = list(own_texts(subject, args.text))
    # Unasked, only the cheap probes try every method.
    all_methods = ("length", "recall") if subject.synthetic else ("length",)
    layout = "{desc}: {percentage:3.0f}%|{bar}| {n}/{total} probes [{elapsed}{postfix}]"
    with tqdm(probes, bar_format=layout, disable=None, leave=False, miniters=0) as bar:
        scored = 0

        def advance(tokens: int) -> None:
            nonlocal scored
            scored += tokens
            bar.set_postfix_str(f"{scored:,} tokens scored")

        for name in bar:
            bar.set_description_str(name)
            extensions = subject.extensions if args.extend or name in all_methods else [Extension()]
            rows += run_probe(name, replace(subject, extensions=extensions, progress=advance), out)
    return rows


def evaluate(args: argparse.Namespace) -> None:
    run, device = checkpoint.find(args.run), choose_device(args.device)
    big = checkpoint.is_pretrained(run)  # which gets smaller defaults
    extensions = [Extension.parse(spec) for spec in args.extend or (["plain", "crop"] if big else USUAL_METHODS)]
    saved = checkpoint.load(run)
    model, tokenizer = checkpoint.unpack(saved)
    identity = {"weights": weights_hash(model), "iter": saved["iter"], "posenc": model.posenc.spec}
    probes, L = args.probes or ([] if args.text else list(PROBES)), model.config.block_size
    subject, name, rows = Subject(model.to(device), tokenizer, [], [], 0, extensions), "", []
    subject.samples = args.samples or (4 if big else subject.samples)
    subject.batch_tokens = args.batch_size * L if args.batch_size else subject.batch_tokens
    subject.synthetic = (args.data or saved.get("settings", {}).get("data")) == "recall"
    if probes:
        documents, name = held_out_text(args, saved, tokenizer)
        tuning, subject.documents = halves(documents) if args.half else ([], documents)
        usual = usual_lengths(L, 4 if big else 16)
        subject.lengths, subject.reach = choose_lengths(subject.documents, usual, args.lengths, args.reach)
        if "length" in probes and not (args.lengths or args.reach):
            note = f"the longest context that this text can supply is {longest(subject.documents):,} tokens"
            rows += [Row("length", "plain", x, note=note) for x in usual if x not in subject.lengths]
        if args.half:
            size = min(L, longest(tuning))
            rows += chunked(Subject(model, tokenizer, tuning, [size], size, samples=1024), "tuning")

    out = Path(args.out_dir) if args.out_dir else results_folder(run) / name
    with folder.locked(out):
        earlier, stored = read_results(out / "eval.json")
        rows = measure(args, subject, probes, out) + rows
        if earlier and stored.get("weights") != identity["weights"]:
            old, earlier = (out / "eval.json").replace(out / f"eval-{stored.get('weights')}.json"), []
            say(f"the earlier results are of other weights, and are kept as {old}")
        kept = merge(earlier, rows)
        write_json(out / "eval.json", to_json(kept, **identity))
        write_text(out / "results.csv", to_csv([asdict(row) for row in kept]))
        for probe in (probe for probe in probes if not args.no_figures):
            from lab.figures import draw_rows

            targets = {row.targets for row in rows if row.probe == probe}  # rows on other targets do not compare
            draw_rows(probe, [row for row in kept if row.probe == probe and row.targets in targets], L, out)
    print(json.dumps(to_json(rows, **identity), indent=1) if args.json else tables(rows))
    say(f"\n± is a 95% interval. Results and figures are in {out}")


if __name__ == "__main__":
    with short_errors(), out_of_memory("Lower --lengths or --batch_size."):
        for CALL in CALLS:
            evaluate(CALL)

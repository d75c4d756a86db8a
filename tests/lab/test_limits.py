"""Absurd settings get a quick refusal that names the limit. They are tried in a process with little memory and time."""

import json
import re
import subprocess
import sys

import pytest
from scripts import ROOT, TINY

pytestmark = pytest.mark.slow
MEMORY = 4 << 30  # bytes of address space
SECONDS = 5  # for each call
PROGRAM = f"""
import itertools, json, resource, signal, sys
from functools import partial
import ablate, eval as eval_script, sample, train

def give_up(*_):
    raise TimeoutError

calls, small, run = json.load(sys.stdin)
names = dict(
    train=lambda **flags: train.train(**small | flags),
    ablate=lambda **flags: ablate.ablate(**small | flags, dry_run=True),
    evaluate=partial(eval_script.evaluate, run, probes="length", no_figures=True, out_dir=small["out_dir"] + "-eval"),
    sample=partial(sample.sample, run, max_new_tokens=40),
    count=itertools.count,
)
names["train"](max_iters=1)  # what is imported late takes no call's time
resource.setrlimit(resource.RLIMIT_AS, ({MEMORY}, {MEMORY}))
signal.signal(signal.SIGALRM, give_up)
results = dict()
for number, call in enumerate(calls):
    small["out_dir"] = str(number)
    signal.alarm({SECONDS})
    try:
        eval(call, names)
        results[call] = "ran"
    except Exception as error:
        results[call] = type(error).__name__ + ": " + str(error)[:2000]
    signal.alarm(0)
print(json.dumps(results))
"""
ANY = "to 1,000,000,000,000"
REFUSED = {
    "ablate(seed=range(10**9))": "seed has too many values: the limit is 5,000",
    "ablate(n_layer=count(1))": "n_layer has too many values: the limit is 5,000",
    "ablate(arms={'a': {'seed': range(10**30)}})": "the limit is 5,000",
    "ablate(seed=range(5000), max_iters=range(1, 5000))": "the limit is 5,000",
    "ablate(lengths=range(1, 10**9))": "lengths has too many values: the limit is 1,000",
    "evaluate(lengths=range(1, 50_000))": "lengths has too many values: the limit is 1,000",
    "evaluate(text='a dog ' * 200_000)": "text has 1,200,000 characters, and the limit is 100,000",
    "ablate(jobs=10**9)": "jobs takes a whole number from 1 to 1,024",
    "train(n_layer=100_000)": "n_layer takes a whole number from 1 to 1,000,",
    "train(n_embd=10**6)": "n_embd takes a whole number from 1 to 65,536",
    "train(n_embd=2**16)": "out of memory",
    "train(vocab_size=10**9)": "vocab_size .* 1,048,576",
    "train(posenc='+'.join(['rope'] * 20_000))": "posenc has 99,999 characters, and the limit is 10,000",
    "train(gradient_accumulation_steps=10**9)": "the limit for an update is 134,217,728 tokens",
    "ablate(gradient_accumulation_steps=10**12)": "the limit for an update",
    "train(posenc=f'rope:selfextend=4:group={10**30}')": f"group .* {ANY}",
    "train(posenc=f'alibi:window={10**30}')": f"window .* {ANY}",
    "ablate(posenc=f'none/txl:width={10**30}')": f"width .* {ANY}",
    "train(posenc=f't5:max_distance={10**400}')": f"max_distance .* {ANY}",
    "train(posenc=f'shaw:clip={10**12}')": "out of memory",
    "ablate(posenc=f'shaw:clip={10**12}')": "out of memory",
    "train(posenc='stickbreaking:gain=1e300')": f"gain .* {ANY}",
    "train(posenc='rope:scaling=linear:factor=1e-300')": "factor .* from 1e-12",
    "train(posenc='/'.join(['path'] * 1000), n_embd=1024)": "more entries than the 2 layers",
    "evaluate(extend=f'selfextend:group={10**30}')": f"group .* {ANY}",
    "sample(extend=f'window:size={10**400}')": f"size .* {ANY}",
    "train(embedding_lr_scale=1e30)": f"embedding_lr_scale .* {ANY}",
    "train(max_iters=10**30)": f"max_iters .* {ANY}",
    "sample(temperature=1e30)": f"temperature .* {ANY}",
}
HARMLESS = [
    "ablate(jobs=1024)",
    "train(posenc=f't5:max_distance={10**12}')",
    "train(posenc=f'rope:window={10**12}:train_length={10**12}:base=1e12')",
    "train(posenc='learned:scaling=linear:factor=1e12')",
    "train(eval_tokens=10**12, random_positions=10**12, warmup_iters=10**12, scramble=f'words:window={10**9}')",
    "evaluate(samples=10**6, batch_size=10**9, lengths=32, extend='plain')",
    "sample(extend=f'crop:stride={10**12}', top_k=10**12)",
    "sample(extend=f'rerope:size={10**12}')",
    "sample(extend='yarn:factor=1e12')",
]
DIVERGES = "train(embedding_lr_scale=1e12, learning_rate=1e12, weight_decay=1e12, max_iters=9)"


@pytest.fixture(scope="module")
def results(tmp_path_factory, text, trained):
    folder = tmp_path_factory.mktemp("limits")
    small = TINY | {"data": str(text), "max_iters": 2, "out_dir": "first"}
    given = json.dumps([[*REFUSED, *HARMLESS, DIVERGES], small, str(trained)])
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{PROGRAM}"]
    done = subprocess.run(command, input=given, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("call", REFUSED)
def test_an_absurd_setting_is_refused_with_its_limit(results, call):
    assert re.match(f"(UserError|EncodingError): .*{REFUSED[call]}", results[call]), results[call]


@pytest.mark.parametrize("call", HARMLESS)
def test_a_huge_setting_that_does_no_harm_still_runs(results, call):
    assert results[call] == "ran"


def test_divergence_names_the_scales_that_were_given(results):
    assert "lower learning_rate or embedding_lr_scale or weight_decay" in results[DIVERGES]

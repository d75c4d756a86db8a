"""Building an encoding from its string, and posenc.py on its own."""

import shutil
import subprocess
import sys

import pytest
import torch

import posenc


def make(spec):
    return posenc.build(spec, posenc.Shape(n_layer=2, n_head=3, n_embd=48, block_size=16))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("RoPe", "Did you mean rope"),
        ("rope:500", "rope:key=value"),
        ("rope:theta=500", "no option 'theta'. It has: .*base"),
        ("alibi:base=2", "It has: window"),
        ("rope:base=big", "finite number"),
        ("rope:base=nan", "finite number"),
        ("rope:rerope=-1", "from 0"),
        ("rope:rerope=1.5", "whole number"),
        ("rope:base=1", "above 1"),
        ("rope:layout=split", "interleaved, half"),
        ("rope:factor=4", "needs a scaling"),
        ("rope:scaling=yarn:factor=0", "above 0"),
        ("rope:partial=0.2", "even, not 3"),
        ("rope:p=2", "at most 1"),
        ("rope:p=0.05", "keeps none"),
        ("rope:skip_every=4", "skip no layer"),
        ("sinusoidal:scaling=yarn", "does not apply"),
        ("t5:n_buckets=2", "n_buckets"),
        ("xpos+cope", "each replace the score"),
        ("rope:rerope=3+xpos", "each replace the score"),
        ("rope:window=4+alibi:window=8", "two windows"),
        ("rope/sinusoidal", "belongs in the first entry"),
        ("rope/alibi+learned", "belongs in the first entry"),
        ("rope/none/alibi", "more entries than the 2 layers"),
        ("rope:rerope=3+shaw", "turn q and k last"),
        ("txl+rope:selfextend=4:group=2", "turn q and k last"),
        ("pope+shaw", "widens q and k"),
        ("rope+", "lacks an encoding"),
        ("rope//alibi", "lacks an encoding"),
        ("rope+alibbi", "Did you mean alibi"),
        ("rope:window=-1", "from 0"),
    ],
)
def test_bad_options_are_refused(spec, message):
    with pytest.raises(posenc.EncodingError, match=message):
        make(spec)


@pytest.mark.parametrize("name", list(posenc.ENCODINGS))
def test_a_resolved_spec_builds_the_same_encoding_again(name):
    encoding = make(name)
    assert make(encoding.spec).options == encoding.options


def test_attend_names_what_it_lacks():
    q = torch.zeros(1, 3, 5, 16)
    with pytest.raises(posenc.EncodingError, match="fox needs x"):
        make("fox").attend(q, q, q)
    with pytest.raises(posenc.EncodingError, match=r"must be \(B, 3, T, 16\)"):
        make("rope").attend(*[q.transpose(1, 2)] * 3)


@pytest.mark.slow
def test_posenc_works_as_one_copied_file(tmp_path):
    shutil.copy(posenc.__file__, tmp_path / "copied.py")
    code = """
import copied, torch
zeros, alibi = torch.zeros(1, 1, 2, 2), copied.build("alibi", copied.Shape(1, 1, 2, 2))
print(alibi.attend(zeros, zeros, torch.eye(2)[None, None])[0, 0, 1].log().diff().item())
"""
    slope = subprocess.check_output([sys.executable, "-E", "-c", code], cwd=tmp_path, text=True)
    assert float(slope) == pytest.approx(2**-8, abs=1e-6)

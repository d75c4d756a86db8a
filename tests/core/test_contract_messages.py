"""`nanopos contract` on a faulty encoding, and on one whose parameters only some layers use."""

import subprocess
import sys

import pytest
from scripts import ROOT

PLUGIN = """
import torch
from nanopos import posenc

@posenc.register("peek")
class Peek(posenc.Encoding):
    def mix_input(self, x, layer, sublayer):
        return x + x.mean(1, keepdim=True)

@posenc.register("every_other")
class EveryOther(posenc.Encoding):
    def setup(self):
        self.slopes = torch.nn.ParameterList(torch.ones(self.shape.n_head) for _ in range(self.shape.n_layer))

    def distance_bias(self, n, layer):
        return -self.slopes[layer][:, None] * n.abs() if layer % 2 == 0 else torch.zeros(self.shape.n_head, len(n))
"""


@pytest.mark.slow
def test_a_failure_names_the_property_the_input_and_the_size(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    command = [sys.executable, "-c", "import lab.plugins; lab.plugins.main()", f"--plugin={tmp_path / 'mine.py'}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert done.returncode == 1 and failed and all("[peek" in line for line in failed)
    for words in ("property: a token changes no earlier logit", "input:    peek, in a tiny", "must agree differ by 2"):
        assert words in done.stdout

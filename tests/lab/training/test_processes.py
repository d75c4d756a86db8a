"""Process groups: how they start and end, what is sent through them, and compiled DDP."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from models import randomised, tokens
from scripts import ROOT, free_port, run, torchrun
from torch._dynamo.backends.distributed import DDPOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import model as transformer
from data.errors import UserError
from lab.training.processes import World
from settings import Settings
from train import Loss

CPU = torch.device("cpu")


@pytest.fixture
def one_rank(monkeypatch):
    """This process as torchrun's only worker."""
    environment = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def test_an_error_leaves_the_group_open_and_the_next_run_still_starts(one_rank):
    with pytest.raises(ZeroDivisionError), World(CPU):
        raise ZeroDivisionError
    assert dist.is_initialized()
    with World(CPU) as world:
        assert world.sum(3) == 3
    assert not dist.is_initialized()


def test_a_gloo_error_names_the_variable_to_set(one_rank, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    with pytest.raises(UserError, match="set GLOO_SOCKET_IFNAME .* Here it is missing0"):
        World(CPU)


def test_big_state_is_not_sent_as_one_pickle(one_rank, monkeypatch):
    pickles = []
    monkeypatch.setattr(dist, "broadcast_object_list", lambda objects, device: pickles.extend(objects))
    with World(CPU) as world:
        world.from_main(lambda: {"model": {"weight": torch.ones(1000, 1000)}, "iter": 7})
    assert [len(sent) < 1000 for sent in pickles] == [True]


EXCHANGE = """
import torch
from lab.training.processes import World

def state():
    numbers = torch.arange(24.0).view(4, 6)
    kinds = [numbers.to(dtype) for dtype in (torch.bfloat16, torch.int64, torch.bool)]
    return {"kinds": kinds, "views": (numbers.T, numbers[2:], numbers[1, 1], numbers[:0]), "iter": 7}

with World(torch.device("cpu")) as world:
    torch.testing.assert_close(world.from_main(state), state(), atol=0, rtol=0)
    print("equal on", world.rank)
"""


@pytest.mark.slow
def test_every_process_receives_tensors_of_any_type_and_layout(tmp_path):
    (tmp_path / "exchange.py").write_text(EXCHANGE)
    printed = run(tmp_path / "exchange", launcher=torchrun(2), env={"PYTHONPATH": str(ROOT)}).out
    assert printed.count("equal on") == 2


@pytest.mark.slow
def test_a_compiled_graph_that_ddp_splits_into_buckets_gives_eager_gradients(one_rank, monkeypatch):
    """DDP's usual 25 MB split the GPU presets' graphs, and would leave this one whole."""
    monkeypatch.setattr(transformer, "SHORT", 8)  # so that shaw's layer runs again in the backward pass
    splitters = []
    compile_graph = DDPOptimizer.compile_fn

    def spy(splitter, *args, **kwargs):
        splitters.append(splitter)
        return compile_graph(splitter, *args, **kwargs)

    monkeypatch.setattr(DDPOptimizer, "compile_fn", spy)

    def gradients(compile):
        model = randomised("rope+t5/shaw", n_embd=192).train()
        loss = torch.compile(Loss(model, Settings()), fullgraph=True, dynamic=False, disable=not compile)
        shared = DistributedDataParallel(loss, gradient_as_bucket_view=True, bucket_cap_mb=1)
        shared(*tokens(2, 2, 16), None)["train_loss"].backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    torch.compiler.reset()
    with World(CPU):
        assert_close(gradients(True), gradients(False), atol=1e-3, rtol=1e-3)
    [splitter] = splitters
    assert len(splitter.buckets) >= 3


ENDS_WITH_WORK_IN_FLIGHT = """
import sys
import torch
from lab.training.processes import World

sys.setswitchinterval(100)  # gloo's thread gets no turn at the GIL unless the main thread gives one up
with World(torch.device("cpu")):
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    torch.distributed.all_reduce(torch.ones(3_000_000), async_op=True)
"""


@pytest.mark.slow
def test_a_late_thread_of_gloo_does_not_abort_the_process_at_exit(one_rank):
    command = [sys.executable, "-c", ENDS_WITH_WORK_IN_FLIGHT]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr

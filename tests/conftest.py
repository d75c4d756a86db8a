import os
import tempfile

# Set before anything imports wandb or reads the cache folder, and inherited by subprocesses.
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_MODE"] = "offline"
os.environ["OMP_NUM_THREADS"] = "1"
_cache = tempfile.TemporaryDirectory(prefix="nanopos-test-")
os.environ["NANOPOS_CACHE"] = _cache.name

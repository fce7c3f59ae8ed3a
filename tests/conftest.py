import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# The tests run two at a time, beside their workers.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# No result comes from an earlier run.
os.environ["FXMEND_CACHE_DIR"] = ""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)

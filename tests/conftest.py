import os

from hypothesis import settings

# Tests run one to a core; subprocesses inherit this.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

"""Freed activations are reused during a fit, and given back after it."""

import json
import os
import platform
import subprocess
import sys

import pytest

from lightning_particles.runtime import heap

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")

PAGES = 160 * 2**20 // 4096
# In a new process, since the allocator's settings outlive a test.
SCRIPT = """
import json, resource, runpy, sys
heap, device = runpy.run_path(sys.argv[1]), sys.argv[2]

def faults_of_a_step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [bytearray(16 * 2**20) for _ in range(10)]
    del activations
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

heap["keep_freed_memory"](device)
first, again = faults_of_a_step(), faults_of_a_step()
heap["return_freed_memory"](device)
print(json.dumps([first, again, faults_of_a_step()]))
"""


@pytest.mark.parametrize(
    ("device", "environment", "reused"),
    [("cpu", {}, True), ("cuda", {}, False), ("cpu", {"MALLOC_TRIM_THRESHOLD_": "131072"}, False)],
)
def test_pages_are_faulted_in_once_unless_the_allocator_is_left_alone(device, environment, reused):
    command = [sys.executable, "-c", SCRIPT, heap.__file__, device]
    first, again, after = json.loads(subprocess.check_output(command, env=os.environ | environment, timeout=60))
    if first < PAGES / 2:
        pytest.skip("huge pages hide the faults")
    assert (again < first / 10) == reused
    assert after > first / 2

"""What the batch index of a long data set costs: `python -m benchmarks.scale_index`."""

import argparse
import resource
import time
from itertools import islice

import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_particles.data.indexed import IndexedBatches


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts in KiB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("rows", 5_000_000), ("particles", 16), ("batch-size", 64), ("steps", 1000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.set_num_threads(1)
    loader = DataLoader(TensorDataset(torch.ones(options.rows)), options.batch_size, shuffle=True)
    before, start = peak_bytes(), time.process_time()
    epoch = IndexedBatches(loader, seed=0).epoch(0, 0, range(options.particles))
    next(epoch)
    first = time.process_time()
    steps = sum(1 for _ in islice(epoch, options.steps))
    each = (time.process_time() - first) / max(steps, 1)
    print(
        f"{options.rows:,} rows, {options.particles} particles: {first - start:.3f} s of CPU to the first batch, "
        f"{each * 1e6:.0f} us for each later one, {(peak_bytes() - before) / 1e6:.0f} MB more at the peak"
    )


if __name__ == "__main__":
    main()

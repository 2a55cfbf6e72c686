"""Run under mpiexec: prints a step's milliseconds of computing and of communicating."""

import time

import numpy as np

import needle as ndl
from needle import distributed, nn

# The hidden units, and the batch.
CASES = [(400, 100), (400, 300), (400, 1000), (400, 3000), (400, 10_000), (4000, 100), (4000, 1000)]


def measure(hidden: int, batch: int) -> str:
    model = nn.Sequential(nn.Linear(784, hidden, False), nn.ReLU(), nn.Linear(hidden, 10, False))
    optimizer = distributed.DataParallel(ndl.optim.SGD(model.parameters(), 0.01))
    x, y = optimizer.share(ndl.rand(batch, 784), ndl.randint(10, (batch,)))
    size = sum(p.numel() for p in model.parameters())
    flat, world = np.zeros(size, np.float32), distributed.MPI.COMM_WORLD

    def stepper(wrapped: ndl.optim.Optimizer) -> object:
        def step() -> None:
            nn.SoftmaxLoss()(model(x), y).backward()
            wrapped.step()

        return ndl.jit(step)

    jobs = [
        stepper(optimizer.optimizer),
        stepper(optimizer),
        lambda: world.Iallreduce(distributed.MPI.IN_PLACE, flat).Wait(),
    ]
    times = np.zeros((30, len(jobs)))
    for i, j in np.ndindex(times.shape):
        world.Barrier()
        start = time.perf_counter()
        jobs[j]()
        times[i, j] = time.perf_counter() - start
    return " ".join(map(str, [size, batch, *1e3 * np.median(times, 0)]))


ndl.set_num_threads(1)
for case in CASES:
    line = measure(*case)
    if distributed.rank == 0:
        print(line, flush=True)

"""The races on small scientific programs."""

from benchmarks.harness import Arena, Entry, milliseconds, speedup, table

PROGRAMS = {
    "Monte Carlo, 200 by 8": ("monte_carlo", {}),
    "Monte Carlo, 5,000 by 50": ("monte_carlo", {"rows": 5000, "columns": 50}),
    "Gaussian process, 40 points": ("gaussian_process", {"points": 40}),
    "Gaussian process, 200 points": ("gaussian_process", {}),
    "Gaussian process, 1,000 points": ("gaussian_process", {"points": 1000}),
    "ODE, 150 steps": ("ode", {}),
    "ODE, 400 steps": ("ode", {"steps": 400}),
}

# This has XLA compile a whole loop as one kernel, which by default it does only for the smallest.
WHOLE_LOOPS = {
    "XLA_FLAGS": "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000"
}
CONTESTANTS = {
    "needle": ("needle", {}),
    "JAX": ("jax", {}),
    "JAX, whole loops": ("jax", WHOLE_LOOPS),
    "HIPS autograd": ("autograd", {}),
    "PyTorch": ("torch", {}),
}


def scientific(rounds: int) -> None:
    rows = []
    with Arena(rounds) as arena:
        for title, program in PROGRAMS.items():
            entries = {
                who: Entry("scientific", "job", (library, *program), environment)
                for who, (library, environment) in CONTESTANTS.items()
            }
            scores = arena.race(entries, tolerance=1e-8)
            afresh = {who: entries[who] for who in ("needle", "JAX")}
            afresh = {who: x._replace(args=(*x.args, True)) for who, x in afresh.items()}
            first = [f"{score.seconds:.2f}" for score in arena.race(afresh, 1e-8).values()]
            ratio = speedup(scores["needle"], [scores["JAX"], scores["JAX, whole loops"]])
            rows.append([title, *map(milliseconds, scores.values()), f"**{ratio}**", *first])
    header = ["", *CONTESTANTS, "vs JAX at its best", "first three calls, s", "JAX's"]
    table("Milliseconds a call, in float64", header, rows)

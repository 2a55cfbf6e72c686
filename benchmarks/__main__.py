"""Runs the benchmarks, and prints Markdown tables."""

import argparse
import os
from pathlib import Path

from benchmarks import (
    ablation,
    gpu_races,
    model_races,
    models,
    op_races,
    programs,
    races,
    scientific_races,
    strain,
)

SECTIONS = {
    section.__name__: section
    for section in (
        races.training, model_races.models, model_races.inference, model_races.long_lstm,
        model_races.large_model, model_races.bfloat16, races.one_thread, races.avx2, races.limits,
        ablation.passes, races.matmul, races.overheads, races.convolution, strain.ten_times,
        strain.peak_memory, strain.busy_core, programs.whole_run, programs.language_model,
        programs.footprint, programs.mpi, op_races.ops, model_races.untuned,
        scientific_races.scientific, gpu_races.gpu,
    )
}  # fmt: skip

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"by default all but gpu: {', '.join(SECTIONS)}"
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contestant gets")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw `training` and `models`")
    parser.add_argument("--hardware", help="for `--chart`: what its title calls this machine")
    parser.add_argument(
        "--models",
        nargs="+",
        default=list(models.MODELS),
        help="for `models` and `bfloat16`: names, with any other sizes, as in gpt:width=256",
    )
    parser.add_argument(
        "--contestants",
        nargs="+",
        choices=model_races.CONTESTANTS,
        default=list(model_races.CONTESTANTS),
        help="for `models`",
    )
    parser.add_argument("--text", type=Path, help="for `language_model`; else Python's manual")
    parser.add_argument(
        "--flags", default="", help="for both programs of `language_model`: --flags='--model lstm'"
    )
    parser.add_argument("--rows", default="", help="for `ops` and `untuned`: a regular expression")
    options = parser.parse_args()
    sections = options.sections or [name for name in SECTIONS if name != "gpu"]
    if unknown := set(sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()}")
    if options.chart and not (options.hardware and {"training", "models"} & set(sections)):
        parser.error("--chart needs --hardware, and the section training or models")
    try:
        chosen = {text: models.named(text) for text in options.models}
    except ValueError as error:
        parser.error(str(error))
    arguments = {
        "models": (chosen, options.contestants),
        "bfloat16": (chosen,),
        "language_model": (options.text, options.flags),
        "ops": (options.rows,),
        "untuned": (options.rows,),
    }
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":  # they hold numpy below its real speed
        os.environ.pop(name, None)
    results = {name: SECTIONS[name](options.rounds, *arguments.get(name, ())) for name in sections}
    if options.chart:
        from benchmarks import chart

        networks, larger = results.get("training", {}), results.get("models", {})
        chart.draw(networks, larger, options.hardware, options.chart)

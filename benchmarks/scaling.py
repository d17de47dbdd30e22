"""A model, not a measurement, of a step on many GPUs: `python benchmarks/scaling.py RECIPE [key=value]`.

It is the model of `did plan`, which docs/performance.md states.
"""

import argparse

from did_megatron.estimates.scaling import Hardware, StepTime
from did_megatron.recipes.loading import load_recipe
from did_megatron.training.forecast import model_of
from did_megatron.training.origins import NO_DATA

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 64, 512], help="a row for each")
    parser.add_argument("--tflops", type=float, default=400, help="useful work of one GPU alone")
    parser.add_argument("--within-node", type=float, default=300, help="bus bandwidth in GB/s")
    parser.add_argument("--between-nodes", type=float, default=100, help="bus bandwidth in GB/s")
    assumed = parser.parse_args()
    recipe = load_recipe(assumed.recipe, [f"data.train={NO_DATA}", *assumed.overrides])
    print("| GPUs |", *(f"{name} |" for name in StepTime._fields), "a step, ms | efficiency |")
    for gpus in assumed.gpus:
        hardware = Hardware(gpus, 79, assumed.tflops, 1, assumed.within_node, assumed.between_nodes)
        step = model_of(recipe, hardware)[0].step_time(recipe)
        times = (f"{1000 * part:,.1f} |" for part in (*step, sum(step)))
        print(f"| {gpus} |", *times, f"{step.compute / sum(step):.0%} |")

"""Figures, which go to build/."""

from bench.peers import python_with
from bench.report import BUILD


def new_figure(columns, width=9, height=3.6, **options):
    python_with("matplotlib")
    from matplotlib.figure import Figure

    figure = Figure((width, height), dpi=110, layout="constrained")
    return figure, figure.subplots(1, columns, **options)


def save_figure(figure, name):
    figure.savefig(BUILD / name, metadata={"Software": None})
    print(f"\nThe plot is in build/{name}.")

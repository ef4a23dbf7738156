"""The folders of the C++ source form layers."""

import collections
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_folders_include_each_other():
    includes = collections.defaultdict(set)
    for top in ("common", "include", "proto", "server", "worker"):
        for source in [*(ROOT / top).rglob("*.h"), *(ROOT / top).rglob("*.cc")]:
            for name in re.findall(r'#include "([^"]+)"', source.read_text()):
                for header in (ROOT / name, ROOT / "include" / name):
                    if header.exists() and header.parent != source.parent:
                        includes[source.parent].add(header.parent)
    order = list(graphlib.TopologicalSorter(includes).static_order())
    assert order.index(ROOT / "server/shards") < order.index(ROOT / "server/exchange")

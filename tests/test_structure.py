"""Properties of the import graph. import-linter checks the layers."""

import graphlib

import grimp


def test_the_import_graph_is_acyclic():
    graph = grimp.build_graph("ppap_framework", "ppap_plugins", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    imports["ppap_framework"] = set()  # It imports its public names lazily.
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)

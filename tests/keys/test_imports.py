import subprocess
import sys

import pytest

CODE = """
import importlib, pkgutil, sys

package = importlib.import_module(sys.argv[1])
for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


@pytest.mark.parametrize(
    ("package", "one_of_it", "unwanted"),
    [
        ("pree_hf.keys", "manifest", {"torch", "pree_hf.keyring"}),
        ("pree_hf.keyring", "backup", {"torch"}),
    ],
    ids=["keys", "keyring"],
)
def test_formats_and_statistics_import_no_torch(package, one_of_it, unwanted):
    loaded = subprocess.check_output([sys.executable, "-c", CODE, package], text=True).split()
    assert f"{package}.{one_of_it}" in loaded
    assert not unwanted.intersection(loaded)

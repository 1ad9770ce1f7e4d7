import subprocess
import sys

import pytest

import streamsvd as ss


@pytest.mark.parametrize("package", [ss, ss.inference])
def test_every_public_name_loads(package):
    assert len(dir(package)) > 5
    for name in dir(package):
        assert getattr(package, name).__name__.rpartition(".")[2] == name
    assert not hasattr(package, "absent")


def test_importing_the_packages_loads_nothing_slow():
    script = "import sys, streamsvd.inference; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)

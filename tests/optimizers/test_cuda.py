import shutil
import subprocess
from importlib import resources

import pytest


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_the_cuda_source_compiles(tmp_path):
    source = resources.files("thinc_shims.optimizers") / "kernels.cu"
    command = ["nvcc", "--ptx", "--Werror", "all-warnings", "-o", tmp_path / "out.ptx", source]
    subprocess.run(command, check=True)
    code = (tmp_path / "out.ptx").read_text()
    assert ".entry squares(" in code and ".entry update(" in code

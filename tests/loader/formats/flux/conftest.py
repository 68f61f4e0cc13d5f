import shutil

import pytest
from flux_support import reference_pipeline


@pytest.fixture(scope="session")
def flux_original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flux")
    reference_pipeline().save_pretrained(folder)
    return folder


@pytest.fixture
def flux(flux_original, tmp_path):
    """The folder of `reference_pipeline`, as a copy that the test may change."""
    return shutil.copytree(flux_original, tmp_path / "flux")

import pytest

from tests.encoders import networks


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    networks.write_picture_model(folder := tmp_path_factory.mktemp("dinov2"))
    return folder


@pytest.fixture(scope="session")
def squares(tmp_path_factory):
    return networks.write_squares(tmp_path_factory.mktemp("squares"))

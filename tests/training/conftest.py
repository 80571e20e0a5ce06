import pytest
from support.training import made_up_text


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(made_up_text())
    return path

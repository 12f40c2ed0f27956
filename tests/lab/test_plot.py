import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from norn.scripts.cli import app

RESULTS = Path(__file__).parents[2] / "results"


def plot(folder):
    return CliRunner().invoke(app, ["plot", str(folder)], catch_exceptions=False)


def test_every_published_plot_is_redrawn_from_the_published_results(tmp_path):
    for path in RESULTS.glob("*.json"):
        shutil.copy(path, tmp_path)
    plot(tmp_path)
    assert {path.name for path in tmp_path.glob("*.png")} == {path.name for path in RESULTS.glob("*.png")}


@pytest.mark.parametrize("content", ["[1]", "{", '{"command": "norn eval text"}'])
def test_another_file_is_refused_by_name(content, tmp_path):
    (tmp_path / "notes.json").write_text(content)
    with pytest.raises(ValueError, match=r"notes\.json is not a results file"):
        plot(tmp_path)

import re
from pathlib import Path

import nbclient
import nbformat


def test_the_tour_trains_explains_and_finds_the_planted_nan(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "tour.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.get("text", "") for output in outputs)
    assert float(re.search(r"held-out digits: ([\d.]+)%", text)[1]) > 88
    assert any("<svg" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert re.search(r"made by sqrt at .*features.*iteration 37 ", text)
    assert "37 steps are kept" in text
    assert re.search(r"(?s)maximum number of solver steps.*A NaN was made by sqrt at .* the loop at .*equinox/", text)

import re

from thinc_shims.cli import main


def test_the_demo_reaches_97_percent_and_reloads(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert float(re.search(r"held-out digits: ([\d.]+)%", output)[1]) >= 97
    assert "Equal predictions: True" in output


def test_a_missing_file_is_one_line_and_a_failure(capsys, tmp_path):
    assert main(["inspect", str(tmp_path / "absent")]) == 1
    assert capsys.readouterr().err.count("\n") == 1

import re
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_deep_mlp_fails_from_two_starts_and_trains_from_ours(capsys):
    runpy.run_path(str(EXAMPLES / "deep_mlp.py"), run_name="__main__")
    printed = capsys.readouterr().out
    rows = [re.split(r"\s{2,}", line) for line in printed.splitlines()[-3:]]
    assert printed.startswith("Not healthy")
    shown = (EXAMPLES.parent / "README.md").read_text(encoding="utf-8")
    assert all(line in shown for line in printed.splitlines()[2:7]), "The README's output is out of date."
    for _, found, accuracy in rows[:2]:
        assert re.fullmatch(r"vanishing-signal at fc\d+", found) and float(accuracy[:-1]) < 20
    assert rows[2][:2] == ["gs.init", "healthy"] and float(rows[2][2][:-1]) > 85

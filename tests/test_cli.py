import re

from typer.testing import CliRunner

from anyshape.cli.main import app


def test_the_demo_reports_one_accurate_program():
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 0, result.output
    assert re.search(r"Compile time: +[\d.]+ s", result.output)
    assert re.search(r"Programs: +1, for 6 shapes", result.output)
    assert re.search(r"Against eager: +[\d.]+ ms instead of [\d.]+ ms", result.output)
    assert float(re.search(r"Largest error: +(\S+),", result.output)[1]) < 1e-4
    assert re.search(r"Most alike: .*password.* and .*password", result.output)


def test_the_demo_names_a_model_that_it_cannot_load(tmp_path):
    result = CliRunner().invoke(app, ["demo", "--model", str(tmp_path)])
    assert result.exit_code == 1
    assert f"error: cannot load the model {str(tmp_path)!r}" in result.output

import pytest

from examples import train_gpt


def test_the_demo_trains(capsys):
    first, last = train_gpt.main(["--steps", "25"])
    assert last < first - 0.5
    assert "gradients match torch.autograd" in capsys.readouterr().out


@pytest.mark.parametrize(("text", "problem"), [(None, "cannot read"), ("short", "too short")])
def test_an_unusable_text_is_refused(text, problem, tmp_path, capsys):
    if text:
        (tmp_path / "text").write_text(text)
    with pytest.raises(SystemExit):
        train_gpt.main([str(tmp_path / "text")])
    assert problem in capsys.readouterr().err

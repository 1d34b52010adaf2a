import json

from shoestring.demo import __main__ as demo


def test_the_demo_runs_twice_and_asks_something_new(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(demo.SETTINGS, "steps", 2)
    for _ in range(2):
        demo.demo(str(llama))
    assert sorted(path.parent.name for path in tmp_path.glob("runs/*/report.html")) == ["demo-1", "demo-2"]
    shown = capsys.readouterr().out
    assert shown.count("before:") == shown.count("after:") == 4
    questions = [json.loads(line)["messages"][0]["content"] for line in demo.SAMPLE.read_text().splitlines()]
    assert demo.QUESTION not in questions and len(set(questions)) == len(questions)

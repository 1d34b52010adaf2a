import subprocess
import sys

import pytest
from runs import PLAIN, assert_same, column, train
from tiny import save_tiny_model

import shoestring
from shoestring.planner.hardware import COSTS
from shoestring.run_dir import RunFolder


def test_a_state_larger_than_the_budget_trains_within_it(chats, tmp_path):
    model = save_tiny_model(tmp_path / "model", hidden_size=512, intermediate_size=1536, num_hidden_layers=34)
    room, settings = 500 * 2**20, {"micro_batch": 4, "device": "cpu", "compile": "off", "steps": 2}
    budget = COSTS["cpu"].process_bytes + room
    job = PLAIN | settings | {"model": str(model), "data": str(chats), "out": "run", "host_memory": budget}
    script = f"import shoestring; shoestring.train(**{job})"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    run, estimate = tmp_path / "run", shoestring.plan(model, chats, **PLAIN | settings)
    assert estimate.workload.checkpoint_bytes > 2 * room and max(column(run, "host_bytes")) < budget
    assert RunFolder(run).recorded()["plan"]["states_on_disk"]
    assert_same(run, train(model, chats, tmp_path / "resident", offload="none", **settings))


def test_scratch_goes_in_the_chosen_folder_and_leaves_nothing(llama, chats, tmp_path):
    with pytest.raises(shoestring.UserError, match="not a folder"):
        train(llama, chats, tmp_path / "run", offload="disk", disk_folder=tmp_path / "fast")
    (tmp_path / "fast").mkdir()
    train(llama, chats, tmp_path / "run", offload="disk", disk_folder=tmp_path / "fast")
    assert str(tmp_path / "fast") in (tmp_path / "run" / "report.html").read_text()
    assert not list((tmp_path / "fast").iterdir())

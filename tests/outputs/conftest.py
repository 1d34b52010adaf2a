import json

import pytest
from tiny import save_tiny_model

import shoestring

LESSON = [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "2 €, red fox."}]


@pytest.fixture(scope="session")
def overfit():
    """Trains until a tiny model knows its data by heart."""

    def train(model, data, out, **settings):
        quick = {"steps": 70, "lr": 1e-2, "schedule": "constant", "precision": "exact", "compute": "fp32"}
        return shoestring.train(model, data, out=out, holdout=0, keep=0, **quick | settings).run

    return train


@pytest.fixture(scope="session")
def lesson():
    return LESSON


@pytest.fixture(scope="session")
def taught(tmp_path_factory, overfit):
    """A run on one ChatML conversation, from a base model with no template whose only stop token is another."""
    folder = tmp_path_factory.mktemp("taught")
    (folder / "private-notes.jsonl").write_text(json.dumps({"messages": LESSON}))
    base = save_tiny_model(folder / "private-base", chat_template=None)
    return overfit(base, folder / "private-notes.jsonl", folder / "run", chat_template="chatml")

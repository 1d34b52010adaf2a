import pytest
from tiny import save_tiny_model


@pytest.fixture(scope="package")
def tied(tmp_path_factory):
    """Four layers, tied embeddings, biases, learned positions, and sizes that no worker count divides."""
    return save_tiny_model(tmp_path_factory.mktemp("gpt2"), "gpt2", n_layer=4)


@pytest.fixture(scope="package")
def eleven(tmp_path_factory):
    """Steps of 5, 5 and 1 rows."""
    from runs import write_chats

    return write_chats(tmp_path_factory.mktemp("data") / "chats.jsonl", 11)

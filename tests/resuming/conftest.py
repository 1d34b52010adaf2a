import pytest
from tiny import save_tiny_model


@pytest.fixture(scope="package")
def dropping(tmp_path_factory):
    """A model with dropout everywhere and tied embeddings."""
    return save_tiny_model(tmp_path_factory.mktemp("gpt2"), "gpt2", resid_pdrop=0.1, embd_pdrop=0.1, attn_pdrop=0.1)

import pytest
from tiny import save_tiny_model


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """Wider and deeper than the small ones, with a head of its own that the chunked model must leave out."""
    return save_tiny_model(tmp_path_factory.mktemp("large"), hidden_size=48, num_hidden_layers=3)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("small"), tie_word_embeddings=True, initializer_range=0.1)

import pytest
import torch
import transformers
from tiny import save_tiny_model

# Tiny models gain nothing from threads, and the suite runs a process on each core.
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()
pytest.register_assert_rewrite("runs")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOESTRING_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    from runs import write_chats

    return write_chats(tmp_path_factory.mktemp("data") / "chats.jsonl")

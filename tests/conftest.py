import gc
import os
import re
import sys
from itertools import pairwise

# Only `pytest -m gpu` sees a GPU, since the other tests compare runs bit for bit. A process cannot
# change its mind, and importing the libraries already starts CUDA.
if ("-m", "gpu") not in pairwise(sys.argv):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import tiny
import torch
from huggingface_hub import constants, hf_api
from hypothesis import settings
from local_hub import WRITE_TOKEN, LocalHub

from relora.data import prepare

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tests run side by side, and bit-identical results need equal thread counts.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def private_token_cache(tmp_path_factory):
    os.environ["RELORA_CACHE"] = str(tmp_path_factory.mktemp("token_cache"))


def pytest_collection_finish():
    gc.freeze()  # or each run's collection of garbage walks through all that has been imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and `pytest -m gpu`")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return tiny.write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.jsonl")


@pytest.fixture(scope="session")
def base(tmp_path_factory, corpus, private_token_cache):
    return tiny.save_base(tmp_path_factory.mktemp("base"), corpus, tiny.tiny_model())


@pytest.fixture(scope="session")
def fine_tuning(base, corpus):
    return {"model_name_or_path": base, "dataset": corpus}


@pytest.fixture(scope="session")
def pretraining(base, corpus):
    """A warm start of 2 steps, then restarts after steps 5, 8 and 11."""
    start = {"model_config": base / "config.json", "warm_start_steps": 2, "warmup_steps": 2}
    return start | {"dataset": corpus, "max_steps": 12}


@pytest.fixture
def refused(capsys):
    """Run the trainer, expect exit status 2, and return its one line of error."""

    def run(output_dir, **options):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            tiny.train(output_dir, **options)
        errors = [line for line in capsys.readouterr().err.splitlines() if "warning:" not in line]
        assert stop.value.code == 2
        assert len(errors) == 1
        return errors[0]

    return run


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The only hub that a test knows. The client has read its variables at import."""
    with LocalHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub_cache"),
            "HF_TOKEN_PATH": str(tmp_path / "no_token"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it remembers the last server
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HF_DATASETS_CACHE": tmp_path / "datasets_cache",
            "HF_HUB_OFFLINE": False,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
            "USE_PARQUET_EXPORT": False,
        }.items():
            monkeypatch.setattr(f"datasets.config.{name}", value)
        yield server
        server.shutdown()


@pytest.fixture
def planned(monkeypatch):
    """The numbers, written as #7#, in the training and the evaluation data of the last run."""
    last = []

    def prepare_data(options, tokenizer, *arguments):
        last[:] = prepare.prepare_data(options, tokenizer, *arguments), tokenizer
        return last[0]

    def numbers():
        data, tokenizer = last
        texts = (
            " ".join(tokenizer.decode(row.input_ids) for row in rows)
            for rows in (data.train, data.eval)
        )
        return tuple(set(map(int, re.findall(r"#(\d+)#", text))) for text in texts)

    monkeypatch.setattr("relora.run.make_plan.prepare_data", prepare_data)
    return numbers

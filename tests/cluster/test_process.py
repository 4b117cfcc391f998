import os
from unittest import mock

import pytest

from epd.cluster.process import show_gpus, tune_process


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_a_worker_takes_no_memory_that_its_peers_could_not_map(name):
    os.environ[name] = "expandable_segments: True,max_split_size_mb:64,backend:cudaMallocAsync"
    tune_process()
    assert os.environ[name] == "expandable_segments:False,max_split_size_mb:64,backend:native"


def test_a_rank_sees_its_own_gpu_first_and_then_its_replicas():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2,3,4,5"
    show_gpus(["5"], ["2", "5", "3"])
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "5,2,3"

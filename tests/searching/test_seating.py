import pytest

from evomerge.searching.seating import fit_gpu_workers, fit_workers


@pytest.mark.parametrize(
    ("cores", "gib", "model_gib", "wanted", "expected"),
    [
        (2, 16, 0.15, None, (2, 1)),
        (16, 30, 6, None, (2, 8)),
        (64, 500, 0.15, None, (16, 4)),
        (2, 1, 6, None, (1, 2)),
        (2, 16, 0.15, 3, (3, 1)),
    ],
)
def test_workers_and_threads_fit_the_machine(cores, gib, model_gib, wanted, expected):
    assert fit_workers(cores, gib * 2**30, model_gib * 2**30, wanted) == expected


@pytest.mark.parametrize(
    ("cores", "gpus", "gib", "model_gib", "wanted", "expected"),
    [(16, 1, 80, 0.15, None, (4, 0.25)), (16, 2, 24, 6, None, (2, 1)), (16, 2, 80, 6, 5, (5, 0.33))],
)
def test_small_models_share_a_gpu(cores, gpus, gib, model_gib, wanted, expected):
    assert fit_gpu_workers(cores, gpus, gib * 2**30, model_gib * 2**30, wanted) == expected

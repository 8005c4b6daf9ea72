import pytest

from evomerge.workers.resources import Fitting, Machine

GIB = 2**30


@pytest.mark.parametrize(
    ("cores", "gib", "model_gib", "workers", "threads"),
    [(2, 16, 0.15, 2, 1), (16, 30, 6, 2, 8), (64, 500, 0.15, 16, 4), (2, 13.2, 6, 1, 2), (8, 500, 3, 2, 4)],
)
def test_workers_and_threads_fit_the_machine(cores, gib, model_gib, workers, threads):
    machine = Machine(cores, gib * GIB, int(model_gib * GIB))
    assert (machine.usual, machine.share(workers).threads) == (workers, threads)


def test_caches_shrink_before_a_machine_is_refused():
    rooms = [Machine(2, gib * GIB, 6 * GIB) for gib in (12, 11.66, 11.41, 11.3)]
    assert [(machine.usual, round(machine.share(1).memo_bytes / GIB, 2)) for machine in rooms] == [
        (1, 0.5),
        (1, 0.25),
        (1, 0),
        (0, 0),
    ]


@pytest.mark.parametrize(
    ("cores", "gpus", "gib", "model_gib", "workers", "share"), [(16, 1, 80, 0.15, 4, 0.25), (16, 2, 24, 6, 2, 1)]
)
def test_small_models_share_a_gpu(cores, gpus, gib, model_gib, workers, share):
    machine = Machine(cores, 128 * GIB, int(model_gib * GIB), gpus, gib * GIB)
    assert (machine.usual, machine.claim(workers)["num_gpus"]) == (workers, share)


@pytest.mark.parametrize("workers", range(1, 12))
def test_ray_can_grant_what_any_number_of_workers_claim(workers):
    """It gives a fraction of one unit, and never parts of two."""
    claim = Machine(4, 64 * GIB, GIB, gpus=2).claim(workers)
    for units, each in ((4, claim["num_cpus"]), (2, claim["num_gpus"])):
        assert (units // each if each >= 1 else units * int(1 / each)) >= workers


@pytest.mark.parametrize("gpus", [1, 2, 3, 8])
def test_no_gpu_is_idle_while_another_is_shared(gpus):
    machine = Machine(64, 512 * GIB, GIB, gpus, 80 * GIB)
    for wanted in range(1, 4 * gpus + 1):
        workers, free = machine.spread(wanted), [1000] * gpus
        claim = round(1000 * machine.claim(workers)["num_gpus"])
        for _ in range(workers):  # Ray takes the fullest GPU that has machine.
            free[free.index(min(part for part in free if part >= claim))] -= claim
        assert gpus - free.count(1000) == min(wanted, gpus)
        assert wanted - gpus < workers <= wanted


def test_whisper_large_on_a_gpu_needs_little_of_the_host_and_goes_by_what_is_free_on_the_card():
    def machine(host, card):
        return Machine(16, host * 1e9, int(6.2e9), 1, card * 1e9, Fitting(alone=5e9))

    assert [(machine(12, card).usual, machine(500, card).most) for card in (15, 24, 80)] == [(0, 0), (1, 1), (3, 6)]
    assert (
        "16.3 GB of GPU memory, and 15.0 GB is free. Free some, set `search.refit: false`" in machine(12, 15).shortage
    )


def test_gram_matrices_count_for_every_worker_and_a_refit_for_one():
    fittings = (Fitting(), Fitting(alone=8e9), Fitting(each=8e9))
    assert [Machine(16, 25e9, int(1e9), fitting=fitting).most for fitting in fittings] == [10, 10, 2]


def test_workers_that_memory_limits_are_spread_too():
    machine = Machine(64, 9.5 * 2.2 * GIB, GIB, 8, 80 * GIB)
    assert (machine.usual, machine.spread(9), machine.spread(15)) == (8, 8, 15)

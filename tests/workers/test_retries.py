import pytest
import torch

from evomerge.errors import is_out_of_memory
from evomerge.workers.retries import Attempts, Fault, Timeouts
from evomerge.workers.tasks import Calibrate, Transcribe


@pytest.mark.parametrize(
    ("fault", "sizes"),
    [
        (Fault.RAISED, [8, 8]),
        (Fault.HUNG, [8, 8]),
        (Fault.DIED, [8, 8, 4, 2]),
        (Fault.OUT_OF_MEMORY, [8, 4, 2, 1, 1]),
    ],
)
def test_every_fault_has_a_bounded_number_of_tries(fault, sizes):
    attempts, tried = Attempts(8), [8]
    while attempts.allow_another(fault):
        tried.append(attempts.at_once)
    assert tried == sizes


def test_pytorchs_own_complaint_is_known_for_want_of_memory():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(raised.value)
    assert not is_out_of_memory(RuntimeError("shapes differ"))


@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED",
        "CUDA_ERROR_OUT_OF_MEMORY",
    ],
)
def test_so_are_those_of_cudas_libraries(words):
    assert is_out_of_memory(RuntimeError(words))


def test_timeouts_follow_the_model_and_the_pace_unless_the_study_sets_them():
    batch, calibration = (
        Transcribe(model="a", recipe=None, drafts=[], proxy=None),
        Calibrate(model="a", audio=None, writes=None),
    )
    usual, fixed = Timeouts(None, 10**9, own_limit=100), Timeouts(5, 10**9, own_limit=100)
    assert (usual.seconds_for(batch), usual.seconds_for(calibration)) == (1300, 13000)
    for timeouts in (usual, fixed):
        timeouts.note(batch, 1000)
    assert (usual.seconds_for(batch), fixed.seconds_for(batch), fixed.seconds_for(calibration)) == (20000, 5, 50)

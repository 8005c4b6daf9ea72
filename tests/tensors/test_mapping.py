import psutil
import pytest
import torch
from safetensors.torch import save_file

from evomerge.checkpoints.formats.weight_files import WeightFile
from evomerge.tensors.mapping import release_mapped_pages


@pytest.mark.skipif(not psutil.LINUX, reason="it reads the sizes of a process's mappings")
@pytest.mark.parametrize("save", [save_file, torch.save])
def test_released_pages_leave_the_process_and_the_tensors_stay_valid(save, tmp_path):
    def held():
        return sum(one.rss for one in psutil.Process().memory_maps() if one.path == str(path))

    tensors = {"wide": torch.randn(2**20), "half": torch.randn(3, 5).half(), "none": torch.zeros(0, 2)}
    save(tensors, path := tmp_path / "weights")
    mapped = WeightFile(path).tensors
    torch.testing.assert_close(mapped, tensors, rtol=0, atol=0)
    assert held() >= 2**22
    release_mapped_pages(now=True)
    assert held() == 0
    torch.testing.assert_close(mapped, tensors, rtol=0, atol=0)

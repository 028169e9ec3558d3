import pytest
import torch

from embermesh.engine.kernels.gpu.words import copy_words

GPU = torch.cuda.is_available()


@pytest.mark.parametrize("count", [0, 1, 2049])
def test_words_go_from_the_host_to_the_start_of_a_tensor(count):
    source = torch.arange(count, dtype=torch.int32)
    source = source.pin_memory() if GPU else source
    out = torch.full((3000,), -1, dtype=torch.int32, device="cuda" if GPU else "cpu")
    copy_words(source, out)
    assert out.tolist() == [*range(count), *[-1] * (3000 - count)]


def test_words_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="Cannot copy 5 values to a tensor of 4"):
        copy_words(torch.zeros(5, dtype=torch.int32), torch.zeros(4, dtype=torch.int32))

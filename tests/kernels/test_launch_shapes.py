"""What the device reports chooses among the CUDA quantizers' launch shapes, and never changes a bit."""

import pytest
import torch

import qgen
from qgen.runtime.jit import cuda_program, driver
from qgen.runtime.ops import launchers
from tests.support import DEVICE, assert_same_bytes, assert_same_parts, randn

pytestmark = pytest.mark.parametrize("kernels", ["cuda"], indirect=True)


@pytest.fixture
def launched(monkeypatch):
    """Each launch's threads and rows ahead, on a device that holds three blocks."""
    found, load = [], cuda_program.load

    class Watched:
        def __init__(self, program, device):
            self.threads, self.start = program.threads, load(program, device).launcher()

        def launcher(self):
            def launch(blocks, arguments):
                found.append((self.threads, arguments.first.sizes.rows_ahead))
                self.start(blocks, arguments)

            return launch

        def resident_clusters(self, cluster):
            return 3

    monkeypatch.setattr(cuda_program, "load", Watched)
    launchers.forget()
    yield found
    launchers.forget()


@pytest.mark.parametrize("scheme", ["fp8_token", "int8_token_asym"])
def test_a_row_takes_fewer_threads_once_the_device_is_full(scheme, kernels, launched):
    for rows in (3, 4):
        x = randn(rows, 7168)
        assert_same_parts(
            qgen.quantize(x, scheme, backend=kernels), qgen.quantize(x, scheme, backend="torch")
        )
    assert [threads for threads, _ in launched] == [224, 128]


def test_a_norm_keeps_its_bits_in_any_batch(kernels, launched):
    x, weight = randn(2, 4, 7168), randn(7168)
    many, one, apart = (
        qgen.rms_norm_quantize(each, weight, "fp8_token", backend=kernels) for each in (x, x[0, 0], x[:, :3])
    )
    assert_same_bytes(many.codes[0, 0], one.codes)
    assert_same_bytes(many.codes[:, :3], apart.codes)
    assert len({threads for threads, _ in launched}) == 1


@pytest.mark.parametrize(("bandwidth", "ahead"), [(16384, 8), (65536, 32)])
def test_faster_memory_is_fetched_further_ahead(bandwidth, ahead, kernels, launched, monkeypatch):
    monkeypatch.setattr(driver, "bandwidth", lambda device: bandwidth)
    x = randn(40, 1024)
    assert_same_parts(qgen.quantize(x, "nf4", backend=kernels), qgen.quantize(x, "nf4", backend="torch"))
    assert [rows for _, rows in launched] == [ahead]


@pytest.mark.gpu
def test_the_bandwidth_is_a_gpus(kernels):
    assert 5e4 < driver.bandwidth(torch.zeros(1, device=DEVICE).device) < 5e7

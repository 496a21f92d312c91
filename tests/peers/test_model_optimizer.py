"""Calibrators and exports beside NVIDIA's Model Optimizer, the successor of pytorch-quantization."""

import numpy as np
import pytest
import safetensors.torch
import torch
from modelopt.onnx.quantization.calib_utils import import_scales_from_calib_cache
from modelopt.torch.quantization.calib import HistogramCalibrator, MaxCalibrator
from support.calibration import DISTRIBUTIONS, calibrator_path, sample, squared_error


def test_it_reads_the_tensorrt_export_back_exactly(quantd, session, tmp_path):
    rng = np.random.default_rng(0)
    names = ["input:0", "/layer1/Add+Relu_output_0", "onnx::Conv_12", "with space", *map(str, range(200))]
    tensors = {name: (rng.standard_normal(9) * 10.0 ** rng.integers(-30, 30)).astype(np.float32) for name in names}
    quantd.post("/calibrate", {"tensors": tensors}, session=session).ok()
    cache = tmp_path / "calibration.cache"
    cache.write_bytes(quantd.get(f"/sessions/{session}/export?to=tensorrt").ok().body)
    want = {f"{name}_scale": float(np.abs(x).max() / np.float32(127)) for name, x in tensors.items()}
    assert import_scales_from_calib_cache(str(cache)) == want


# No case keeps every dimension: Model Optimizer then reduces them all, unlike pytorch-quantization and quantd.
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((4, 3, 3, 3), None), ((4, 3, 3, 3), 0), ((2, 5, 7), -1), ((2, 5, 7), (0, 2)), ((1, 9), 0)],
)
def test_the_pytorch_quantization_export_is_max_calibrators_amax(quantd, session, shape, axis):
    theirs = MaxCalibrator(8, axis, False)
    for batch in np.random.default_rng(1).standard_normal((3, *shape)).astype(np.float32):
        theirs.collect(torch.from_numpy(batch))
        quantd.post("/calibrate", {"input": batch, "axis": axis}, session=session, name="quantizer").ok()
    ours = safetensors.torch.load(quantd.get(f"/sessions/{session}/export?to=pytorch_quantization").ok().body)
    torch.testing.assert_close(ours["quantizer._amax"], theirs.compute_amax(), rtol=0, atol=0)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_histogram_methods(quantd, session, distribution):
    x = sample(distribution, 2)
    theirs = HistogramCalibrator(8, None, False)
    theirs.collect(torch.from_numpy(x))
    quantd.post("/calibrate", x, session=session, method="entropy", convention="pytorch_quantization").ok()

    def ours(method):
        return quantd.get(calibrator_path(session), method=method).json()["amax"]

    assert ours("entropy") == pytest.approx(float(theirs.compute_amax("entropy")), rel=0.25)
    assert ours("percentile") == pytest.approx(float(theirs.compute_amax("percentile")), rel=0.01)
    assert squared_error(x, ours("mse")) <= 1.02 * squared_error(x, float(theirs.compute_amax("mse")))

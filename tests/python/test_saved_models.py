"""What tl::save_model writes, in PyTorch and in ONNX Runtime."""

import sys
import warnings

import pytest
import torch
import torchloop
from conftest import drive, run


def session_of(path):
    import onnxruntime  # after PyTorch, whose C++ library may be newer than the system's

    return onnxruntime.InferenceSession(path)


@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet", "unet", "transformer"])
def test_a_model_trained_in_cpp_gives_its_outputs_in_python_and_onnx(tmp_path, name):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    drive("save_example_model", name=name, out=tmp_path, device="sim" if name == "mlp" else "cpu")
    program = torch.export.load(tmp_path / "model.pt2")
    torch.testing.assert_close(
        dict(program.state_dict), dict(torch.load(tmp_path / "weights.pt")), rtol=0, atol=0
    )
    files = tmp_path / "model.pt2", tmp_path / "model.onnx"
    if name == "mlp":
        run(sys.executable, "-m", "torchloop", "onnx", *files)
    else:
        torchloop.to_onnx(*files)
    session = session_of(files[1])
    for rows in (1, 7):
        tensors = torch.load(tmp_path / f"{rows}.pt")
        expected, inputs = tensors.pop("output"), list(tensors.values())
        feed = {one.name: x.numpy() for one, x in zip(session.get_inputs(), inputs, strict=True)}
        for found in program.module()(*inputs), torch.tensor(session.run(["output"], feed)[0]):
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_checked_archive_becomes_onnx_in_eval_mode(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
    torchloop.export(model, torch.randn(1, 3), tmp_path / "model.pt2")
    torchloop.to_onnx(tmp_path / "model.pt2", tmp_path / "model.onnx")
    x = torch.randn(7, 3)
    [found] = session_of(tmp_path / "model.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.tensor(found), model.eval()(x))


def test_a_file_that_is_no_archive_leaves_the_old_onnx(tmp_path):
    (tmp_path / "model.onnx").write_text("old")
    (tmp_path / "text.pt2").write_text("text")
    torch.save({}, tmp_path / "state.pt2")
    for name in ("missing", "text", "state"):
        with pytest.raises(torchloop.ExportError, match=f"{name}.pt2"):
            torchloop.to_onnx(tmp_path / f"{name}.pt2", tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 3

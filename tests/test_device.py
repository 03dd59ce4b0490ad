"""Each choice by hardware, with the hardware's answers replaced where this machine lacks it."""

from types import SimpleNamespace

import pytest
import torch
from support import new_trainer, noise_images, read
from torch.utils._python_dispatch import TorchDispatchMode

import augwise
from augwise import InputError
from augwise.device import Machine, with_float64
from augwise.training.options import Options


@pytest.fixture
def hardware(monkeypatch):
    def pretend(gpus=0, driver=True, generation=8, mps=False, bfloat16=False):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0 and driver)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=16 << 30))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bfloat16, raising=False)

    return pretend


@pytest.mark.parametrize(
    ("has", "chosen", "prefetches"),
    [
        ({}, ("cpu", "float32", True), [False, True]),
        ({"bfloat16": True}, ("cpu", "bfloat16", True), [False, True]),
        ({"mps": True, "bfloat16": True}, ("mps", "float32", False), [False, False]),
        ({"gpus": 1, "generation": 6}, ("cuda", "float32", False), [True, True]),
        ({"gpus": 1, "generation": 7}, ("cuda", "float16", True), [True, True]),
        ({"gpus": 2, "generation": 9}, ("cuda", "bfloat16", True), [True, True]),
    ],
)
def test_the_device_precision_and_layout_follow_the_hardware(hardware, has, chosen, prefetches):
    hardware(**has)
    machine = Machine.choose()
    assert (machine.device.type, machine.precision, machine.channels_last) == chosen and machine.notice is None
    assert [machine.prefetches(decoded) for decoded in (True, False)] == prefetches
    assert with_float64(machine.device).type == chosen[0].replace("mps", "cpu")


def test_a_gpu_whose_driver_is_too_old_gives_a_notice_and_the_cpu(hardware):
    hardware(gpus=1, driver=False)
    assert Machine.choose().device.type == "cpu" and "driver" in Machine.choose().notice
    assert Machine.choose("cpu").notice is None
    with pytest.raises(InputError, match="driver"):
        Machine.choose("cuda")


def test_pixels_stay_on_a_gpu_if_they_take_a_quarter_of_it_at_most(hardware):
    hardware(gpus=1)
    assert [Machine.choose().keeps_pixels(gigabytes << 30) for gigabytes in (4, 5)] == [True, False]
    assert not Machine.choose("cpu").keeps_pixels(1)


def test_each_process_of_a_job_takes_its_own_gpu(hardware, monkeypatch):
    hardware(gpus=2, mps=True)
    with pytest.raises(InputError, match="has 2 GPUs"):
        Machine.for_training(Options(devices=3))
    for device in ("mps", "cuda:1"):
        with pytest.raises(InputError, match="cannot share"):
            Machine.for_training(Options(devices=2, device=device))
    for name, value in {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    machine = Machine.for_training(Options())
    assert (machine.device, machine.processes) == (torch.device("cuda:1"), 4)


@pytest.mark.parametrize("accelerator", [False, True])
def test_either_renderer_ignores_the_callers_autocast(monkeypatch, accelerator):
    policy, images = augwise.Policy.parse("standard+stain"), noise_images(4)
    expected = policy.views(images)
    monkeypatch.setattr("augwise.views.render.is_accelerator", lambda device: accelerator)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(policy.views(torch.from_numpy(images)), expected, atol=1e-4, rtol=0)


class ConvolutionGradients(TorchDispatchMode):
    """The types in which they are computed, by whether the input is smaller than the kernel."""

    def __init__(self):
        super().__init__()
        self.types = {"smaller": set(), "other": set()}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.convolution_backward.default:
            _, inputs, weight = args[:3]
            self.types["smaller" if inputs.shape[-1] < weight.shape[-1] else "other"].add(inputs.dtype)
        return function(*args, **(kwargs or {}))


SAFE = {"smaller": {torch.float32}, "other": {torch.bfloat16}}


def test_a_kernel_wider_than_its_input_gets_the_float32_gradient_under_bfloat16():
    machine, layer, inputs = (
        Machine.choose("cpu", "bfloat16"),
        torch.nn.Conv2d(256, 512, 3, 2, 1),
        torch.randn(8, 256, 1, 1),
    )
    machine.place(layer)
    with machine.autocast():
        output = layer(inputs)
    assert output.dtype == torch.bfloat16
    output.sum().backward()
    expected = torch.zeros_like(layer.weight)
    expected[:, :, 1, 1] = inputs.sum(dim=(0, 2, 3))
    torch.testing.assert_close(layer.weight.grad, expected)


@pytest.mark.parametrize("micro_batch", [None, 2])
def test_training_follows_that_rule(folder, micro_batch):
    trainer = new_trainer(read(folder)[0], backbone="test_resnet", precision="bfloat16", batch_size=4)
    trainer.method.micro_batch = micro_batch
    with ConvolutionGradients() as seen:
        trainer.step(0)
    assert seen.types == SAFE


def test_fine_tuning_follows_that_rule(folder, hardware):
    hardware(bfloat16=True)
    encoder = new_trainer(read(folder)[0], backbone="test_resnet").method.encoder
    with ConvolutionGradients() as seen:
        augwise.evaluate(encoder, folder, protocol="finetune", finetune_steps=1, quiet=True)
    assert seen.types == SAFE


def test_a_linear_layer_gives_the_same_numbers_when_embedding():
    layer, tokens = torch.nn.Linear(48, 20), torch.randn(3, 50, 48)
    with Machine.choose("cpu").inference():
        found = [layer(tokens), layer(tokens[:, 0]), torch.nn.functional.linear(tokens.transpose(0, 1), layer.weight)]
    expected = tokens @ layer.weight.T
    torch.testing.assert_close(found, [expected + layer.bias, expected[:, 0] + layer.bias, expected.transpose(0, 1)])


def test_a_gpu_autotunes_and_embeds_in_tf32_and_the_callers_settings_come_back(hardware, monkeypatch):
    hardware(gpus=1)
    machine, cudnn, matmul = Machine.choose(), torch.backends.cudnn, torch.backends.cuda.matmul
    before = matmul.fp32_precision
    with machine.autotuning(), machine.inference():
        assert cudnn.benchmark and matmul.fp32_precision == "tf32"
    assert not cudnn.benchmark and matmul.fp32_precision == before
    monkeypatch.setattr(cudnn, "deterministic", True)
    with machine.autotuning():
        assert not cudnn.benchmark


@pytest.mark.parametrize("works", [True, False])
def test_compiling_keeps_the_loss_and_a_failure_names_the_flag(folder, monkeypatch, works):
    graphs, compile_with, images = [], torch.compile, read(folder)[0]

    def backend(graph, inputs):
        graphs.append(graph)
        return graph if works else 1 / 0

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_with(function, backend=backend, **options)
    )
    torch.compiler.reset()
    compiled = new_trainer(images, compile=True)
    if works:
        assert compiled.step(0).item() == pytest.approx(new_trainer(images).step(0).item()) and len(graphs) == 1
    else:
        with pytest.raises(augwise.AugwiseError, match="Leave out --compile"):
            compiled.step(0)

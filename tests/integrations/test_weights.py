"""Which models are fit to resume from. Sharded ones are in tests/watchdog/rank_scenarios.py."""

import math

import pytest
import torch
from torch import nn

from trainhealth.integrations._weights import Weights


class Quantized(torch.Tensor):
    """As torchao's tensors: a float dtype in name, integers and scales inside, few operations."""

    def __new__(cls, numbers, scale):
        return torch.Tensor._make_wrapper_subclass(cls, numbers.shape, dtype=scale.dtype)

    def __init__(self, numbers, scale):
        self.numbers, self.scale = numbers, scale

    def __tensor_flatten__(self):
        return ["numbers", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is not torch.ops.aten.detach.default:
            raise NotImplementedError(function)
        return cls(args[0].numbers, args[0].scale)


def with_frozen(tensor):
    model = nn.Linear(2, 2)
    model.base = nn.Parameter(tensor, requires_grad=False)
    return model


def test_a_quantized_weight_is_judged_by_its_scales():
    scale = torch.ones(2)
    weights = Weights(with_frozen(Quantized(torch.ones(2, 2, dtype=torch.int8), scale)))
    assert (weights.began_sound, weights.spoiled()) == (True, None)
    scale[0] = math.nan
    assert weights.spoiled() == "base"


@pytest.mark.parametrize("dtype", ["bfloat16", "float4_e2m1fn_x2"])
def test_packed_numbers_are_not_taken_for_nan(dtype):
    dtype = getattr(torch, dtype, None) or pytest.skip("this torch has no such dtype")
    model = with_frozen(torch.full((8,), 255, dtype=torch.uint8).view(dtype))
    weights = Weights(model)
    assert (weights.began_sound, weights.spoiled()) == (True, None)
    model.bias.data[0] = math.nan
    assert weights.spoiled() == "bias"


def test_a_frozen_parameter_that_goes_bad_later_counts():
    weights = Weights(model := with_frozen(torch.ones(2)))
    model.base[0] = math.nan
    assert weights.spoiled() == "base"


@pytest.mark.parametrize(("name", "spoiled"), [("best", None), ("running_var", "running_var")])
def test_a_buffer_may_begin_as_nan_unless_it_is_a_running_statistic(name, spoiled):
    model = nn.BatchNorm1d(2)
    model.register_buffer(name, torch.full((2,), math.nan))
    assert Weights(model).spoiled() == spoiled


def test_a_parameter_that_deepspeed_has_partitioned_is_judged_by_its_part():
    model = nn.Linear(2, 2)
    model.weight.ds_tensor, model.weight.data = torch.ones(2), torch.empty(0)
    weights = Weights(model)
    model.weight.ds_tensor[0] = math.inf
    assert weights.spoiled() == "weight"


def test_a_class_may_be_ruled_out_at_any_time():
    weights = Weights(model := nn.Linear(2, 2))
    model.bias.data[0] = -math.inf
    assert weights.spoiled() is None

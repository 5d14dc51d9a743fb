import copy

import pytest
import torch

from tests.conformance.test_models import batch
from tests.families import fcos
from tpu_detection.config import OptimizerConfig
from tpu_detection.runtime.device import open_device
from tpu_detection.training.step import TrainStep


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_groups_update_as_torch_optims_do(name):
    model = fcos()
    stock, inputs = copy.deepcopy(model), model.pad(*batch())
    settings = OptimizerConfig(
        name=name, weight_decay=0.5, norm_weight_decay=0, bias_weight_decay=0.1, backbone_lr_scale=0.1
    )
    TrainStep(model, open_device("cpu"), settings)(*inputs, 0.01)

    def group(key, weight):
        decay = 0 if ".conv.1." in key else 0.1 if key.endswith("bias") else 0.5
        return {"params": [weight], "weight_decay": decay, "lr": 0.001 if "body" in key else 0.01}

    optimizer = (torch.optim.SGD if name == "sgd" else torch.optim.AdamW)(
        [group(*each) for each in stock.named_parameters()]
    )
    sum(stock(*inputs).values()).backward()
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=1e-6)

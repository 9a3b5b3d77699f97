import copy

import torch
from detectron2.modeling.backbone.fpn import LastLevelP6P7

from contreg_d2.modeling.stock import repair


def test_a_pyramid_that_ends_in_one_cell_has_the_right_gradient_in_bfloat16():
    torch.manual_seed(0)
    plain, x = LastLevelP6P7(32, 32), torch.randn(2, 32, 2, 2)
    repair(repaired := copy.deepcopy(plain))
    [expected] = torch.autograd.grad(plain(x)[1].square().sum(), plain.p7.weight)
    for _ in range(5):
        stale = [torch.full((2**power,), torch.nan) for power in range(6, 18)]
        del stale
        with torch.autocast("cpu", torch.bfloat16):
            p7 = repaired(x)[1]
        [found] = torch.autograd.grad(p7.float().square().sum(), repaired.p7.weight)
        torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05)

import pytest
import torch
from timm.loss import AsymmetricLossMultiLabel
from torch.nn.functional import binary_cross_entropy_with_logits

from raymiml.coasl.loss import asymmetric_loss


@pytest.fixture
def batch():
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(40, 7, generator=generator)
    return logits.requires_grad_(), (torch.rand(40, 7, generator=generator) < 0.3).float()


def gradient(loss, logits):
    return torch.autograd.grad(loss.sum(), logits)[0]


@pytest.mark.parametrize("settings", [(0, 4, 0.05), (1, 2, 0.2), (2, 2, 0)])
def test_value_and_gradient_equal_timms(batch, settings):
    gamma_pos, gamma_neg, margin = settings
    theirs = AsymmetricLossMultiLabel(gamma_neg, gamma_pos, margin, 1e-12, True)(*batch)
    ours = asymmetric_loss(*batch, *settings)
    # Some versions of timm sum over the batch, and some average.
    theirs = theirs * (1 if theirs > ours.sum() / 2 else len(ours))
    torch.testing.assert_close(ours.sum(), theirs, rtol=1e-4, atol=0)
    torch.testing.assert_close(
        gradient(ours, batch[0]), gradient(theirs, batch[0]), rtol=0, atol=1e-3
    )


def test_without_gammas_and_margin_it_is_cross_entropy(batch):
    expected = binary_cross_entropy_with_logits(*batch, reduction="none")
    torch.testing.assert_close(asymmetric_loss(*batch, 0, 0, 0), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("margin", [0, 0.05])
@pytest.mark.parametrize("target", [0, 1])
def test_extreme_half_precision_logits_stay_finite(dtype, margin, target):
    logits = torch.linspace(-25, 85, 111, dtype=dtype, requires_grad=True)
    loss = asymmetric_loss(logits, torch.full((111,), float(target)), 0.5, 0.5, margin)
    assert loss.dtype == torch.float32
    assert loss.isfinite().all()
    assert gradient(loss, logits).isfinite().all()


def test_an_unchecked_entry_has_no_loss_and_no_gradient(batch):
    logits, targets = batch
    targets[:, 2] = torch.nan
    loss = asymmetric_loss(logits, targets, 0, 0, 0)
    for values in (loss, gradient(loss, logits)):
        assert (values[:, 2] == 0).all()
        assert (values[:, 3] != 0).all()


def test_it_leaves_the_gradient_mode_alone(batch):
    with torch.no_grad():
        assert not asymmetric_loss(*batch, 0, 4, 0.05).requires_grad
        assert not torch.is_grad_enabled()

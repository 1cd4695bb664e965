import pytest
import torch
from scipy import stats

from gainstage.errors import GainstageError
from gainstage.planning.fills import Orthogonal
from gainstage.sampling import orthogonal, write


def written(shape, *arguments, dtype=torch.float32, **options):
    tensor = torch.full(shape, torch.nan, dtype=dtype)
    write(tensor, Orthogonal(0.1, *arguments, **options), seed=0, name="w")
    return tensor


def assert_orthogonal(matrices, std=0.1, tolerance=2e-5):
    values = torch.linalg.svdvals(matrices.double()) / (std * max(matrices.shape[-2:]) ** 0.5)
    assert (values - 1).abs().max() < tolerance


@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 7), (7, 1), (32, 32), (10, 90), (300, 300), (900, 270), (50000, 8)]
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12), (torch.bfloat16, 1e-2)]
)
def test_all_singular_values_are_equal(shape, dtype, tolerance):
    assert_orthogonal(written(shape, (0,), (1,), dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize(("rows", "columns"), [(3, 3), (5, 2), (2, 5)])
def test_matrices_are_as_uniform_as_scipys(rows, columns):
    long = max(rows, columns)
    ours = written((4000, rows, columns), (1,), (2,)).double() / (0.1 * long**0.5)
    theirs = torch.from_numpy(stats.ortho_group.rvs(long, 4000, random_state=0)[:, :rows, :columns])
    for entry in ours.flatten(1).T:
        assert stats.kstest((entry + 1) / 2, stats.beta((long - 1) / 2, (long - 1) / 2).cdf).pvalue > 1e-3
    for statistic in lambda q: q.diagonal(dim1=1, dim2=2).sum(1), lambda q: q[:, :2, :2].det():
        assert stats.ks_2samp(statistic(ours), statistic(theirs)).pvalue > 1e-3
    if rows == columns:
        assert ours.det().mean().abs() < 0.05


def test_panels_and_groups_give_the_same_matrices(monkeypatch):
    whole = written((5, 2, 40, 30), (2,), (3,), blocks=2)
    monkeypatch.setattr(orthogonal, "_PANEL", 8)
    monkeypatch.setattr(orthogonal, "_GROUP", 5000)
    torch.testing.assert_close(written((5, 2, 40, 30), (2,), (3,), blocks=2), whole)


def test_axes_and_blocks_say_where_the_matrices_lie():
    tensor = written((4, 3, 12, 2), (2,), (3, 0), blocks=2)
    matrices = tensor.permute(1, 2, 3, 0).reshape(6, 6, 8)
    assert_orthogonal(matrices)
    assert len(matrices[:, 0, 0].unique()) == 6


def test_signed_indices_mirror_leave_empty_columns_and_free_a_spare_row():
    centre_taps = tuple(index * (tap == 1) for index in (1, 2, 3, -1, -2, -3) for tap in range(3))
    tensor = written((5, 6, 3), (0,), (1, 2), rows=(1, 2, -1, -2, 0), columns=centre_taps)
    small = tensor[:2, :3, 1]
    expected = torch.zeros(5, 6, 3)
    expected[:4, :, 1] = torch.kron(torch.tensor([[1.0, -1], [-1, 1]]), small.contiguous())
    assert torch.equal(tensor[:4], expected[:4])
    assert_orthogonal(small, small.square().mean().sqrt())
    assert tensor[:4].square().mean().sqrt() == pytest.approx(0.1)
    assert len(tensor[4].abs().unique()) == tensor[4].numel()


def test_the_callers_modes_change_no_bit():
    plain = written((300, 300), (0,), (1,), rows=tuple(range(1, 301)))
    tensor = torch.empty(300, 300)
    with torch.autocast("cpu"), torch.device("meta"):
        write(tensor, Orthogonal(0.1, (0,), (1,), rows=tuple(range(1, 301))), seed=0, name="w")
    assert torch.equal(tensor, plain)


@pytest.mark.parametrize(
    "options", [{"in_axes": (0,)}, {"in_axes": (2,)}, {"blocks": 3}, {"rows": (1, -1)}, {"columns": (0,) * 4}]
)
def test_a_fill_that_does_not_fit_is_refused(options):
    with pytest.raises(GainstageError, match="does not fit"):
        written((4, 4), **{"out_axes": (0,), "in_axes": (1,)} | options)

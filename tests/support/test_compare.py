import numpy as np
import pytest

from support.compare import assert_agrees

F32 = np.float32


@pytest.mark.parametrize(
    "found, expected, options",
    [
        (F32([0.0]), F32([-0.0]), {}),
        (np.complex64([1]), np.complex64([complex(1, -0.0)]), {}),
        (F32([1]), np.float64([1]), {}),
        (F32([1]), F32([[1]]), {}),
        ([F32(1)], [F32(1), F32(1)], {}),
        (F32([1e9, 1, 2, 1.1]), F32([1e9, 1, 2, 1]), {"tolerance": 1e-5}),
        (F32([np.nan]), F32([1]), {"tolerance": 1e-5}),
        (F32([np.inf]), F32([-np.inf]), {"tolerance": 1e-5}),
        (np.int64([2**60 + 1]), np.int64([2**60]), {"tolerance": 1e-5}),
        (F32([1.5, 1.5]), F32([1, 1]), {"error": np.array([1, 0.1])}),
        (F32([0.0, 1]), F32([-0.0, 1]), {"error": np.array([0, 1])}),
    ],
)
def test_a_difference_in_one_element_is_reported(found, expected, options):
    with pytest.raises(AssertionError):
        assert_agrees(found, expected, **options)


def test_any_nan_and_what_lies_within_its_own_error_agree():
    assert_agrees(F32([np.nan, np.inf]), F32([-np.nan, np.inf]))
    assert_agrees(F32([np.nan, 1.5, 2]), F32([1, 1, 2]), error=np.array([np.inf, 0.5, 0]))

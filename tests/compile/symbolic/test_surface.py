"""Each method on placeholders gives what torch gives on values, or refuses while the graph is built."""

import os
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import toro
from tests.tensor.surface import catalogue, database, test_own_cases
from tests.tensor.surface.test_operator_database import UNINITIALISED, _call, _samples
from toro import ToroError

# TORO_GRAPH_SAMPLES=20 makes a longer search.
SAMPLES = int(os.environ.get("TORO_GRAPH_SAMPLES", "1"))
# What a graph cannot hold: values in Python, facts of memory and autograd, sparse results, and the operations
# for which torch cannot tell a shape without values. `addbmm_` can enlarge its target, which its fake kernel denies.
REFUSED = set(
    """item tolist numpy to_numpy equal allclose is_nonzero apply_ map_ map2_
    stride storage_offset dim_order is_contiguous is_conj is_neg is_inference is_pinned is_shared is_set_to set_
    share_memory_ as_subclass grad grad_dtype requires_grad retains_grad is_leaf output_nr
    to_sparse to_sparse_coo to_sparse_csr to_sparse_csc to_sparse_bsr to_sparse_bsc sparse_dim dense_dim
    one_hot lstsq histogramdd tensor_split addbmm_""".split()
)
# Here a first size is tied to a known one, as a weight's is to the input's channels, or it sets the number of results.
NEED_KNOWN_SIZES = REFUSED | set(
    """__getitem__ addbmm addmm addmm_ addmv addr addr_ affine_grid as_strided_scatter batch_norm bilinear
    broadcast_tensors broadcast_to cholesky_inverse cholesky_solve column_stack conv_tbc copy_ corrcoef cov
    cross_entropy ctc_loss diagonal_scatter expand group_norm index_add index_add_ index_copy index_copy_
    instance_norm is_same_size istft layer_norm ldl_factor ldl_factor_ex ldl_solve linalg_lu_solve linear
    linear_cross_entropy lu_solve masked_fill mm matrix_sqrth multi_dot multi_head_attention_forward mv
    nll_loss reshape rms_norm scaled_dot_product_attention stft sum_to_size tensordot tensorinv tensorsolve
    unbind unflatten view""".split()
)


def _copies(call):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone(), call)


def _is_dense(call):
    return all(x.layout == torch.strided for x in tree_leaves(call) if isinstance(x, torch.Tensor))


def check(method, call, reference, values, varying):
    """Whether the graph was built. Every tensor argument is a placeholder, whose first size may be None."""
    theirs_in, feeds = _copies(call), {}
    torch.manual_seed(1)
    try:
        theirs = reference(*theirs_in[0], **theirs_in[1])
    except Exception:
        return None

    def symbolic(x):
        shape = [None if varying and not axis else size for axis, size in enumerate(x.shape)]
        feeds[key := toro.placeholder(x.dtype, shape)] = x
        return key

    args, kwargs = tree_map_only(torch.Tensor, symbolic, _copies(call))
    try:
        built = catalogue.caller(method)(*args, **kwargs)
    except ToroError:
        return False
    if not any(isinstance(x, torch.Tensor) for x in tree_leaves(toro.unwrap(built))):
        if not varying:
            assert built == theirs or method == "name"
        return True

    torch.manual_seed(1)
    ours, ours_in = toro.unwrap(toro.run((built, list(feeds)), feeds))
    for told, our, their in zip(*map(tree_leaves, (toro.unwrap(built), ours, theirs)), strict=True):
        if their is not None:
            assert (told.dtype, our.dtype, our.shape) == (their.dtype, their.dtype, their.shape)
            assert [a if type(a) is int else b for a, b in zip(told.shape, their.shape, strict=True)] == [
                *our.shape
            ]
            if values:
                torch.testing.assert_close(our, their, equal_nan=True)
    if values:
        changed = [x for x in tree_leaves(theirs_in) if isinstance(x, torch.Tensor)]
        torch.testing.assert_close(ours_in, changed, equal_nan=True)
    return True


def sweep(method, calls, reference, values):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for call in filter(_is_dense, calls):
            assert check(method, call, reference, values, False) is not False or method in REFUSED
            assert check(method, call, reference, values, True) is not False or method in NEED_KNOWN_SIZES


@pytest.mark.parametrize(("method", "op"), list(database.cases()), ids=lambda x: getattr(x, "full_name", x))
def test_method_on_placeholders_agrees_with_torchs_samples(method, op):
    samples = _samples(op, database.dtypes(op)[0], 2 * SAMPLES + 1)
    # The first sample is often a lone number.
    calls = [_call(method, sample) for sample in samples[len(samples) > 1 :][-SAMPLES:]]
    sweep(method, calls, catalogue.reference(method), method not in UNINITIALISED)


@pytest.mark.parametrize(("method", "args", "kwargs", "reference", "values"), test_own_cases.CASES)
def test_method_on_placeholders_agrees_with_toros_cases(method, args, kwargs, reference, values):
    if any(isinstance(x, torch.Tensor) for x in tree_leaves(args)):
        sweep(method, [(args, kwargs)], reference or catalogue.reference(method), values)

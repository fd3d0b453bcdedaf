from contextlib import ExitStack

from threadpoolctl import threadpool_info, threadpool_limits

from tfdebug.analyzers.compute.blas import one_blas_thread


def numpy_threads():
    return next(each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"])


def test_the_limit_lasts_until_the_last_of_two_overlapping_blocks_ends():
    with threadpool_limits(2, "blas"), ExitStack() as first:
        first.enter_context(one_blas_thread())
        with one_blas_thread():
            first.close()
            assert numpy_threads() == 1
        assert numpy_threads() == 2

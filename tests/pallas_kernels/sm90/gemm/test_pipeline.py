import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import make_kernel
from pallas_kernels.sm90.gemm.pipeline import Pipeline
from tests.pallas_kernels.inputs import sample_normal


def test_a_pipeline_without_a_cluster_reuses_its_stages(run):
    """The GEMMs test the multicast pipeline."""
    x = sample_normal(0, (5, 64, 64))

    def body(x, output, pipeline):
        assert pipeline.stage_count == 2

        @pl.when(lax.axis_index("warpgroup") == 1)
        def _():
            @pl.loop(0, len(x))
            def _(i):
                stage = pipeline.producer_acquire(i)
                stage.load_tma(x.at[i], stage.buffers[0])

            pipeline.producer_tail(len(x))

        @pl.when(lax.axis_index("warpgroup") == 0)
        def _():
            @pl.loop(0, len(x))
            def _(i):
                index = pipeline.get_stage_index(i)
                pipeline.consumer_wait(index)
                output[i] = plgpu.load(pipeline.buffers[0].at[index], layout=plgpu.Layout.WGMMA)
                plgpu.commit_smem()
                pipeline.consumer_release(i)

    def copy(x):
        pipeline = Pipeline.allocate(
            [(64, 64)], jnp.bfloat16, smem_bytes=20000, producer_arrivals=1, consumer_count=1
        )
        output = jax.ShapeDtypeStruct(x.shape, x.dtype)
        options = {"num_threads": 2, "thread_name": "warpgroup", "scratch_types": [pipeline]}
        return make_kernel("copy", body, out_type=output, **options)(x)

    np.testing.assert_array_equal(run(copy, x), x)

import jax
import jax.numpy as jnp
from flax import nnx

import jmoe


def test_x64_widens_no_result_of_float32_inputs():
    def compute_results():
        rngs, x = nnx.Rngs(0), jnp.ones((2, 6, 4), jnp.float32)
        router, experts = jmoe.Router(4, 3, rngs=rngs), jmoe.MLPExperts(4, 5, 3, rngs=rngs)
        routing = jmoe.top_k_routing(x, 2, capacity=2, priority="score")
        biased_router = jmoe.Router(
            4, 3, gate=jmoe.CosineGate(4, 3, rngs=rngs), score="sigmoid", balancing_bias=True
        )
        custom = jmoe.Experts(lambda rngs: nnx.Linear(4, 4, rngs=rngs), 3, rngs=rngs)
        attention = jmoe.AttentionExperts(4, 2, 3, rope_base=10, rngs=rngs)
        return (
            jmoe.MoE(router, attention)(x),
            jmoe.MoE(biased_router, custom)(x),
            jmoe.MoE(jmoe.ExpertChoiceRouter(4, 3, rngs=rngs), experts)(x),
            jmoe.MoE(router, experts, capacity=2)(x),
            (routing, routing.dropped, routing.token_ids, routing.choice_ids),
            jmoe.route(routing.expert_ids, routing.weights, 4),
            jmoe.Permutation.from_indices(routing.expert_ids, 4),
            jmoe.Permutation.from_mask(x > 0, None),
        )

    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        leaves = jax.tree.leaves(jax.eval_shape(compute_results))
    assert {leaf.dtype.name for leaf in leaves} == {"float32", "int32", "bool"}

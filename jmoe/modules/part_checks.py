"""Checks that the parts of a layer are compatible."""

from jmoe.modules.experts.base import RoutedExperts
from jmoe.modules.experts.extra import ExtraExperts
from jmoe.modules.experts.latent import Latent
from jmoe.modules.routers.expert_choice import ExpertChoiceRouter
from jmoe.modules.routers.top_k import Router


def check_parts(
    router: Router | ExpertChoiceRouter,
    experts: RoutedExperts,
    latent: Latent | None,
    extra_experts: ExtraExperts | None,
) -> None:
    """Requires parts of the right types, whose widths and numbers of experts agree."""
    if not isinstance(router, Router | ExpertChoiceRouter):
        raise TypeError(
            "router must be a jmoe.Router, a subclass of it or a jmoe.ExpertChoiceRouter, "
            f"got {type(router).__name__}. The order is MoE(router, experts)."
        )
    if not isinstance(experts, RoutedExperts):
        raise TypeError(
            "experts must be jmoe.MLPExperts, GatedMLPExperts or AttentionExperts, or a module of "
            f"your own wrapped in jmoe.Experts or SequenceExperts; got {type(experts).__name__}."
        )
    if latent is not None and not all(callable(getattr(latent, n, None)) for n in ("down", "up")):
        raise TypeError(
            "latent must be a jmoe.LatentProjection, or a module with the callables down and up; "
            f"got {type(latent).__name__}."
        )
    if extra_experts is not None and not (
        callable(extra_experts) and hasattr(extra_experts, "num_experts")
    ):
        raise TypeError(
            "extra_experts must be jmoe.IdentityExperts(...), jmoe.NullExperts(...) or a module "
            f"like them; got {extra_experts!r}."
        )
    expert_width = getattr(experts, "d_model", None)
    if latent is None:
        hint = "Build both with the same d_model, or pass latent=jmoe.LatentProjection(...)"
        _check_equal(hint, router=("d_model", router.d_model), experts=("d_model", expert_width))
    else:
        hint = "Build latent with the router's d_model, and the experts' as d_latent"
        d_model, d_latent = (getattr(latent, name, None) for name in ("d_model", "d_latent"))
        _check_equal(hint, router=("d_model", router.d_model), latent=("d_model", d_model))
        _check_equal(hint, latent=("d_latent", d_latent), experts=("d_model", expert_width))
    num_extra = 0 if extra_experts is None else extra_experts.num_experts
    if router.num_experts != experts.num_experts + num_extra:
        raise ValueError(
            f"router has num_experts={router.num_experts}, but experts has "
            f"num_experts={experts.num_experts}. Build both with the same num_experts, or make up "
            f"the difference with extra_experts, which has {num_extra}."
        )


def _check_equal(hint: str, **parts: tuple[str, int | None]) -> None:
    """Requires two parts' `(name, size)` to have equal sizes, where both are known."""
    (part, (name, size)), (other_part, (other_name, other_size)) = parts.items()
    if None not in (size, other_size) and size != other_size:
        raise ValueError(
            f"{part} has {name}={size}, but {other_part} has {other_name}={other_size}. {hint}."
        )

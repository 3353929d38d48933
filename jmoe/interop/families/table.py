"""The table of Hugging Face model families: what each one's MoE block computes.

An entry reads exactly the config fields that transformers reads, with transformers' defaults.
"""

from collections.abc import Callable
from functools import partial

from jmoe.interop.config import ModelConfig
from jmoe.interop.families import kimi, sigmoid, softmax
from jmoe.interop.layer_spec import LayerSpec

Family = Callable[[ModelConfig], LayerSpec]

# A multimodal model is listed with its text model, whose `model_type` a config may omit.
_TABLE: dict[str, Family] = {
    "afmoe": sigmoid.describe_afmoe,
    "aria aria_text": softmax.describe_aria,
    "axk1": sigmoid.describe_axk1,
    "axk2": partial(sigmoid.describe_deepseek, scale=2.5),
    "bailing_hybrid": sigmoid.describe_bailing,
    "beam": partial(sigmoid.describe_deepseek, scale=2.5, groups=(8, 4), d_shared=0),
    "cohere2_moe": softmax.describe_cohere2,
    "dbrx": softmax.describe_dbrx,
    "deepseek_v2 deepseek_ocr2 deepseek_ocr2_text": softmax.describe_deepseek_v2,
    "unlimited_ocr unlimited_ocr_text": softmax.describe_deepseek_v2,
    "deepseek_v3 deepseek_v32 kimi_k2 kimi_k25": sigmoid.describe_deepseek_v3,
    "deepseek_v4": sigmoid.describe_deepseek_v4,
    "dots1": partial(sigmoid.describe_deepseek, normalize=False, shared_count=0),
    "dots3_note dots3_note_text": sigmoid.describe_dots3,
    "ergo": sigmoid.describe_ergo,
    "ernie4_5_moe": softmax.describe_ernie,
    "ernie4_5_vl_moe ernie4_5_vl_moe_text": softmax.describe_ernie_vl,
    "exaone_moe glm_moe_dsa sarvam_mla sarvam_moe": partial(sigmoid.describe_deepseek, scale=2.5),
    "flint": partial(softmax.describe_with_shared, normalize=True, score="sigmoid"),
    "gemma4 gemma4_text": softmax.describe_gemma4,
    "glm4_moe glm4v_moe glm4v_moe_text solar_open": sigmoid.describe_deepseek,
    "glm4_moe_lite": partial(sigmoid.describe_deepseek, scale=1.8),
    "glm5_next glm5_next_text": sigmoid.describe_glm5_next,
    "gpt_oss": softmax.describe_gpt_oss,
    "granitemoe": softmax.describe_granite,
    "granitemoehybrid": partial(softmax.describe_granite_shared, default=1024),
    "granitemoeshared granitemoe_swa": softmax.describe_granite_shared,
    "hunyuan_v1_moe": softmax.describe_hunyuan,
    "hy_v3": sigmoid.describe_hy_v3,
    "hy_v4 hy_v4_vl hy_v4_vl_text": sigmoid.describe_hy_v4,
    "inkling_mm_model inkling_text": sigmoid.describe_inkling,
    "inkling2 inkling2_text inkling2_loop inkling2_loop_text": sigmoid.describe_inkling2,
    "jamba": partial(softmax.describe_granite, normalize=False),
    "jetmoe": softmax.describe_jetmoe,
    "kimi_linear": kimi.describe_kimi_linear,
    "kolibri1 kolibri1_1": sigmoid.describe_kolibri,
    "laguna": sigmoid.describe_laguna,
    "lara_mini": partial(softmax.describe_with_shared, normalize=True),
    "lfm2_moe": sigmoid.describe_lfm2,
    "llama4 llama4_text": sigmoid.describe_llama4,
    "longcat_flash": softmax.describe_longcat,
    "mellum qwen3_omni_moe qwen3_omni_moe_thinker qwen3_omni_moe_text": partial(
        softmax.describe_standard, normalize=True
    ),
    "mimo_v2_flash": partial(sigmoid.describe_deepseek, d_shared=0),
    "minicpm5_moe": partial(sigmoid.describe_deepseek, scale=3.66),
    "minimax_m2": partial(softmax.describe_mixtral, **sigmoid.SIGMOID_WITH_BIAS),
    "minimax_m3_vl minimax_m3_vl_text": sigmoid.describe_minimax_m3,
    "mistral4": partial(softmax.describe_mistral4, normalize=True),
    "mistral_large4 mistral_large4_text": partial(softmax.describe_mistral4, normalize=None),
    "mixtral minimax": softmax.describe_mixtral,
    "muse_spark muse_spark_text": sigmoid.describe_muse_spark,
    "nemotron_h": sigmoid.describe_nemotron_h,
    "olmoe flex_olmo": softmax.describe_olmoe,
    "param2moe": partial(sigmoid.describe_deepseek, scale=2.5, shared_count=2),
    "phimoe": softmax.describe_phimoe,
    "qwen2_moe": partial(softmax.describe_qwen2, normalize=False),
    "qwen3_5_moe qwen3_5_moe_text": partial(softmax.describe_qwen2, normalize=None),
    "qwen3_moe": partial(softmax.describe_standard, normalize=False),
    "qwen3_next qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text": partial(
        softmax.describe_qwen2, normalize=True
    ),
    "qwen3_vl_moe qwen3_vl_moe_text": softmax.describe_qwen3_vl,
    "step3p5 step3p7": sigmoid.describe_step,
    "switch_transformers": softmax.describe_switch,
    "zaya": softmax.describe_zaya,
}
FAMILIES = {name: family for names, family in _TABLE.items() for name in names.split()}

UNSUPPORTED_FAMILIES = {
    "diffusion_gemma": "it is a diffusion model, not a causal language model",
    "doge": "its experts are single neurons, and a token's routing reads other tokens' logits",
    "nllb-moe": "it is an encoder-decoder model that normalizes the weights after dropping tokens",
}

"""Refuses, by name, the options of TRL's that pdray cannot honour."""

from collections.abc import Mapping
from typing import Any

from pdray.protocol.errors import SettingsError, quote
from pdray.protocol.grammar import GRAMMAR_FIELDS
from pdray.protocol.params import SamplingParams

_VLLM_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
_DECIDED_ELSEWHERE = {"n": "num_generations", "seed": "seed", "sampling_seed": "seed"}
# A trainer scores tokens under softmax(logits / temperature), over each token's sampling mask if it is given one.
_UNFILTERED: dict[str, tuple[object, ...]] = {"top_k": (0, -1), "top_p": (1,), "min_p": (0,)}
_UNFILTERED |= dict.fromkeys(GRAMMAR_FIELDS, (None, ""))
# Any other value of these samples from something else.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "repetition_penalty": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "min_new_tokens": (0,),
    "logit_bias": ({},),
}


def check_grpo(args: Any) -> None:
    if args.vllm_mode not in ("colocate", "server"):
        raise SettingsError(f"vllm_mode must be 'colocate' or 'server', not {quote(args.vllm_mode)}")
    _refuse(
        use_transformers_continuous_batching=args.use_transformers_continuous_batching and "pdray is what generates",
        vllm_model_impl=args.vllm_model_impl not in ("vllm", "auto") and "it runs only its own models",
    )
    sampling = sampling_params(args, args.generation_kwargs or {})
    if off := _how_to_ignore_logprobs(args):
        _require_trainers_distribution(sampling, args, f"leave it out, or set {off}")


def needs_masks(args: Any, sampling: SamplingParams, *, has_rollout_func: bool) -> bool:
    """Whether `GRPOTrainer` compares its logprobs with those of an engine that filters."""
    off, name = _how_to_ignore_logprobs(args), first_filter(sampling)
    if off and name and has_rollout_func:
        raise SettingsError(
            f"TRL takes no sampling masks from a rollout_func, so with {name}={getattr(sampling, name)} the importance "
            f"ratios would be wrong; leave it out, or set {off}"
        )
    return bool(off and name)


def first_filter(sampling: SamplingParams) -> str | None:
    return next((name for name, neutral in _UNFILTERED.items() if getattr(sampling, name) not in neutral), None)


def check_trainer(trainer: Any) -> None:
    """What shows only once TRL has built the model and the accelerator."""
    state = trainer.accelerator.state
    is_fsdp1 = getattr(getattr(state, "fsdp_plugin", None), "fsdp_version", None) == 1
    columns = getattr(trainer.train_dataset, "column_names", None) or ()
    _refuse(
        deepspeed=state.deepspeed_plugin is not None and "use DDP or FSDP2",
        FSDP1=is_fsdp1 and "set fsdp_version to 2",
        quantization_config=getattr(trainer.model, "is_quantized", False) and "train on 16- or 32-bit weights",
        images=not {"image", "images"}.isdisjoint(columns) and "it reads only text, so drop that dataset column",
    )


def sampling_params(args: Any, generation_kwargs: Mapping[str, Any]) -> SamplingParams:
    """As in TRL, `generation_kwargs` override the configuration."""
    for name in _DECIDED_ELSEWHERE.keys() & generation_kwargs.keys():
        raise SettingsError(f"generation_kwargs cannot hold {name!r}; set the config's {_DECIDED_ELSEWHERE[name]}")
    fields = {
        "max_new_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_k": args.top_k,
        "top_p": args.top_p,
        "min_p": args.min_p,
        "repetition_penalty": getattr(args, "repetition_penalty", None),
        "regex": getattr(args, "vllm_structured_outputs_regex", None),
    } | {_VLLM_NAMES.get(name, name): value for name, value in generation_kwargs.items()}
    until_context_is_full: dict[str, Any] = {"max_new_tokens": 1 << 31}
    given = {name: value for name, value in fields.items() if value is not None}
    return SamplingParams(**until_context_is_full | given)


def _how_to_ignore_logprobs(args: Any) -> str:
    """Empty, if the trainer makes no use of the engine's."""
    changes = ["vllm_importance_sampling_correction=False"] if args.vllm_importance_sampling_correction else []
    return " and ".join(changes + ["off_policy_mask_threshold=None"] * (args.off_policy_mask_threshold is not None))


def _require_trainers_distribution(sampling: SamplingParams, args: Any, remedy: str) -> None:
    for name, neutral in (_NEUTRAL | {"temperature": (args.temperature,)}).items():
        if (value := getattr(sampling, name)) not in (None, *neutral):
            raise SettingsError(
                f"with {name}={quote(value)}, pdray would sample from another distribution than the one that the "
                f"trainer scores, so the importance ratios would be wrong; {remedy}"
            )


def _refuse(**reasons: str | bool | None) -> None:
    for option, reason in reasons.items():
        if reason:
            raise SettingsError(f"pdray cannot be used with {option}: {reason}")

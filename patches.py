"""Every change that we make to a library's internals. Each has a test of its behaviour, most in tests/test_patches.py.

Overridden methods of the Trainer are not patches; they are in training/trainer.py and in each method's trainer.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from importlib import import_module
from types import MethodType, SimpleNamespace
from typing import Any


def replace_forward(module: Any, forward: Callable[..., Any]) -> None:
    """For this one module; its class and its saved weights stay as they are."""
    module.forward = MethodType(forward, module)


def attention_of(config: Any) -> str:
    return config._attn_implementation


def set_attention(config: Any, name: str | None) -> None:
    """A loaded model switches at once, without transformers' check that it knows the implementation."""
    config._attn_implementation = name


def keep_stop_tokens(generation_config: Any) -> None:
    """Saved with this mark, the settings pass for a copy of config.json, which does not hold our stop tokens."""
    generation_config._from_model_config = False


@contextmanager
def without_gathering(trainer: Any, gather: Callable[[Any], Any] = lambda values: values) -> Iterator[None]:
    """TRL gathers a metric for each row over the ranks, which fails when they hold different numbers of rows."""
    accelerator = trainer.accelerator
    trainer.accelerator = SimpleNamespace(
        device=accelerator.device, parallelism_config=None, gather=gather, gather_for_metrics=gather
    )
    try:
        yield
    finally:
        trainer.accelerator = accelerator


@contextmanager
def as_one_process(trainer: Any) -> Iterator[None]:
    """TRL's GRPO loss sums over the ranks, and divides by their number. Our trainer weights each rank's part itself."""
    with without_gathering(trainer):
        trainer.accelerator.num_processes, trainer.accelerator.reduce = 1, lambda values, reduction: values
        yield


@contextmanager
def every_position_labelled() -> Iterator[None]:
    """On a GPU, TRL's head looks for the labelled positions, which waits for the device four times a pass."""
    utils: Any = import_module("trl.trainer.utils")
    looks, utils._use_triton = utils._use_triton, lambda device: False
    try:
        yield
    finally:
        utils._use_triton = looks


def turn_off_triton_head() -> None:
    """TRL's head then runs on PyTorch's own operations, as it does where Triton is not installed."""
    import_module("trl.kernels.chunked_logprob")._TRITON_AVAILABLE = False  # type: ignore[attr-defined]


def divert_function(module: Any, name: str, keyword: str, replacement: Callable[..., Any]) -> None:
    """A call of the module's function that passes `keyword` goes to `replacement`, with the function put first."""
    stock = getattr(module, name)
    if getattr(stock, "diverted_by", None) == keyword:
        return

    @wraps(stock, updated=())
    def function(*args: Any, **options: Any) -> Any:
        return replacement(stock, *args, **options) if keyword in options else stock(*args, **options)

    function.diverted_by = keyword  # type: ignore[attr-defined]
    setattr(module, name, function)


def expose_head_bias(head: Any) -> None:
    """TRL reads the output head's bias, which PEFT's wrapper for trainable tokens does not pass on."""
    head.__dict__["bias"] = head.original_module.bias


@contextmanager
def dora_lengths_from(row_lengths: Callable[..., Any]) -> Iterator[None]:
    """PEFT cannot measure a sharded weight, and rounds a 16-bit one's lengths, so a new adapter changes the model."""
    linear: Any = import_module("peft.tuners.lora.dora").DoraLinearLayer
    stock = linear.update_layer

    def update_layer(layer: Any, **given: Any) -> None:
        # The classes for embeddings and convolutions inherit this method.
        if type(layer) is linear:
            lengths = row_lengths(*(given[key] for key in ("base_layer", "lora_A", "lora_B", "scaling")))
            layer.weight = import_module("torch.nn").Parameter(lengths)
        else:
            stock(layer, **given)

    linear.update_layer = update_layer
    try:
        yield
    finally:
        linear.update_layer = stock


def keep_trainable_layout(model: Any) -> None:
    """On some CPUs, a 4-bit layer's first evaluation repacks it for a bfloat16 kernel that has no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def import_bitsandbytes() -> None:
    """PEFT imports it for every adapter, and on those CPUs the import would download that kernel from the Hub."""
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with _not_installed("kernels"), _compiling_at_first_call():
        import_module("bitsandbytes")


def import_trl_without_wandb() -> None:
    """TRL imports W&B for a link in its model card, which our trainers do not write. That takes half a second."""
    import_module("transformers.trainer")
    with _not_installed("wandb"):
        import_module("trl.trainer.base_trainer")


@contextmanager
def _not_installed(name: str) -> Iterator[None]:
    module = sys.modules.get(name)
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]
        if module:
            sys.modules[name] = module


@contextmanager
def _compiling_at_first_call() -> Iterator[None]:
    """`torch.compile` loads the compiler as it wraps a function. That takes a second, and few runs call one."""
    torch: Any = import_module("torch")
    stock = torch.compile

    def wrap(function: Callable[..., Any] | None = None, **options: Any) -> Callable[..., Any]:
        if function is None:
            return partial(wrap, **options)
        compiled = cache(lambda: stock(function, **options))
        return wraps(function)(lambda *args, **kwargs: compiled()(*args, **kwargs))

    torch.compile = wrap
    try:
        yield
    finally:
        torch.compile = stock


def limit_hub_silence(seconds: float) -> None:
    """By default the Hub client waits for ever on a connection that has gone quiet."""
    import huggingface_hub as hub

    if (session := hub.get_session()).timeout.read is None:
        session.timeout = hub.utils.httpx.Timeout(seconds)


@contextmanager
def hub_offline() -> Iterator[None]:
    """`kernels` takes no argument that keeps it to the download cache, and the client reads its variable only once."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def stop_download_counts() -> None:
    """`datasets` reports each load to a counter, and HF_HUB_DISABLE_TELEMETRY does not stop that."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


def quiet_prefect_internals() -> None:
    """As the command ends, Prefect counts the log lines that it has yet to send, through a handler of its own."""
    logging.getLogger("prefect._internal").handlers = [logging.NullHandler()]

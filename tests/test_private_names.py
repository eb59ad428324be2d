"""Private names of our libraries that we would go on using in silence if they were renamed.

Those that patches.py changes are tested by their behaviour, in test_patches.py.
"""

import platform
from importlib.metadata import distribution

import pytest
import torch

WORDS_IN_SOURCES = [
    ("bitsandbytes.nn.modules", "self.quant_state"),
    ("transformers.modeling_utils", "self._supports_flash_attn"),
    ("transformers.modeling_utils", "self._supports_flex_attn"),
    ("transformers.modeling_utils", "._supports_attention_backend"),
    ("transformers.modeling_utils", "self._no_split_modules"),
    ("transformers.core_model_loading", '"HF_DEACTIVATE_ASYNC_LOAD"'),
    ("transformers.distributed.fsdp", '"_is_fsdp_managed_module"'),
    ("transformers.modeling_utils", "backend=backend)"),
    ("transformers.utils.chat_template_utils", "def _get_template_variables("),
]


@pytest.mark.parametrize(("module", "words"), WORDS_IN_SOURCES)
def test_the_library_still_uses_the_name(module, words):
    source = distribution(module.partition(".")[0]).locate_file(module.replace(".", "/") + ".py")
    assert words in source.read_text(encoding="utf-8")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is used on x86 alone")
def test_onednns_product_is_there():
    inputs, weight = torch.randn(4, 8), torch.randn(3, 8)
    torch.testing.assert_close(
        torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], ""), inputs @ weight.T
    )

"""Models whose code assumes more than Llama's does."""

import argparse

from transformers import AutoConfig, MambaConfig, MambaForCausalLM, OlmoeModel

from ds_models import Family
from ds_models.trial import require_own_result
from ds_train._cli.trainable import with_lora


def test_the_trial_runs_code_whose_heads_must_fill_the_hidden_size():
    config, tried = AutoConfig.for_model("olmoe", num_hidden_layers=1, num_experts=8), []
    family = Family("olmoe", "OlmoeModel", qk_norms="all heads")
    require_own_result(OlmoeModel, config, family, lambda model: tried.append(model.config))
    assert tried[-1].hidden_size == tried[-1].num_attention_heads * tried[-1].head_dim


def test_default_lora_targets_leave_out_what_mamba_reads_itself():
    model = MambaForCausalLM(MambaConfig(vocab_size=16, hidden_size=16, num_hidden_layers=1))
    options = argparse.Namespace(lora=2, lora_targets=None, lora_dropout=None, lora_alpha=None)
    targets = with_lora(model, options).peft_config["default"].target_modules
    assert "in_proj" in targets and "out_proj" not in targets

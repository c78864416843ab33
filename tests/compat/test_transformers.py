"""Tiny random models of transformers on kernfold, against their eager attention in float64."""

import copy

import pytest
from support import assert_close, host

import kernfold as kf

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from kernfold.compat.transformers import register  # noqa: E402

pytestmark = pytest.mark.slow
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
}
TOKENS = torch.randint(3, 50, (2, 9), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
PACKED = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 2], [0, 1, 0, 1, 2, 3, 4, 5, 6]])
INPUTS = {"plain": {}, "padded": {"attention_mask": LEFT_PADDED}, "packed": {"position_ids": PACKED}}


@pytest.fixture(autouse=True)
def _masks_of_float32(monkeypatch):
    """Eager attention takes its softmax in float32, where a row of float64's least number gives NaN."""
    masks = transformers.AttentionMaskInterface._global_mapping
    eager = masks["eager"]
    monkeypatch.setitem(masks, "eager", lambda **given: eager(**given | {"dtype": torch.float32}))


def pair(name, kind=transformers.AutoModelForCausalLM, device="cpu", **sizes):
    register()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **(sizes or SIZES | MODELS[name]), eos_token_id=None)
    ours, eager = (
        kind.from_config(copy.deepcopy(config), attn_implementation=each, experts_implementation="eager").eval()
        for each in ("kernfold", "eager")
    )
    eager.load_state_dict(ours.state_dict())
    return ours.to(device), eager.double()


def logits_and_gradients(model, inputs, call=None):
    inputs = {name: each.to(model.device) for name, each in inputs.items()}
    logits = (model if call is None else call)(TOKENS.to(model.device), use_cache=False, **inputs).logits
    # At a padding token, which sees no key, eager attention gives the mean of all the values.
    logits = logits[inputs["attention_mask"].bool()] if "attention_mask" in inputs else logits
    return logits, *torch.autograd.grad(logits.sin().sum(), list(model.parameters()))


def assert_models_agree(ours, eager, inputs, call=None):
    # The models keep float32 in their norms and rotations.
    assert_close(logits_and_gradients(ours, inputs, call), host(logits_and_gradients(eager, inputs)), slack=16)


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_logits_and_gradients(name, inputs):
    assert_models_agree(*pair(name), INPUTS[inputs])


@pytest.mark.parametrize(
    ("name", "cache", "is_padded"),
    [
        ("llama", "dynamic", False),
        ("llama", "static", True),
        ("mistral", "static", False),
        ("gemma2", "static", True),
        ("gpt_oss", "dynamic", True),
    ],
)
def test_generate(name, cache, is_padded):
    def generated(model):
        mask = LEFT_PADDED if is_padded else None
        settings = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(TOKENS, attention_mask=mask, cache_implementation=cache, **settings)

    ours, eager = map(generated, pair(name))
    assert ours.sequences.tolist() == eager.sequences.tolist()
    assert_close(ours.logits, host(eager.logits), slack=16)


def test_an_encoder_and_a_decoder_with_a_position_bias():
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    models = pair("t5", transformers.AutoModelForSeq2SeqLM, **sizes)
    assert_models_agree(*models, {"attention_mask": LEFT_PADDED, "decoder_input_ids": TOKENS})


def test_a_mask_of_the_callers_own():
    added = torch.zeros(2, 1, 9, 9).masked_fill(torch.eye(9).roll(1, 0).bool(), -1e9)
    ours, eager = pair("llama")
    right = host(eager(TOKENS, attention_mask=added).logits)
    for mask in (added, added == 0):
        assert_close(ours(TOKENS, attention_mask=mask).logits, right, slack=16)


def test_a_model_compiles_whole():
    ours, eager = pair("gemma2")
    assert_models_agree(ours, eager, INPUTS["padded"], torch.compile(ours, fullgraph=True, backend="aot_eager"))


def test_the_mask_is_small_and_reads_no_value():
    register()
    config = transformers.MistralConfig(attn_implementation="kernfold", sliding_window=100)
    tokens, padding = torch.empty(2, 10**6, 8, device="meta"), torch.empty(2, 10**6, dtype=torch.bool, device="meta")
    mask = transformers.masking_utils.create_sliding_window_causal_mask(config, tokens, padding, None)
    assert max(each.numel() for each in mask.function.tensors) == 2 * 10**6


def test_a_model_with_an_attention_of_its_own_is_refused():
    ours, _ = pair("bloom", vocab_size=50, hidden_size=8, n_layer=1, n_head=2)
    with pytest.raises(kf.UnsupportedError, match="reads its attention mask as a tensor"):
        ours(TOKENS)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "inputs"), [("gemma2", "packed"), ("gpt_oss", "padded")])
def test_on_a_gpu(name, inputs):
    assert_models_agree(*pair(name, device="cuda"), INPUTS[inputs])


@pytest.mark.gpu
def test_the_host_does_not_wait():
    model, tokens, padding = pair("gemma2", device="cuda")[0].bfloat16(), TOKENS.cuda(), LEFT_PADDED.cuda()
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            model(tokens, attention_mask=padding, use_cache=False).logits.sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")

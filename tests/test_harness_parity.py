"""A transformers model gets from our harness model what lm-evaluation-harness's own `hf` model gives it."""

from types import SimpleNamespace

import pytest
import tokenizers

from causal_lms import IDS, save_model
from did_megatron.launchers.demo_text import sentences

LONG = " ".join(sentences()[:4])  # several times the model's 24 places


def asked(*arguments):
    return [SimpleNamespace(args=one) for one in arguments]


def save_metaspace_with_bos(folder):
    backend = tokenizers.SentencePieceBPETokenizer()
    backend.train_from_iterator([*sentences()[:40], "\n\t"], IDS, 1, ["<s>", "</s>", "<unk>"], show_progress=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.save(str(folder / "tokenizer.json"))
    return {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@pytest.fixture(scope="module", params=["byte-level", "metaspace-with-bos"])
def models(request, tmp_path_factory):
    import transformers
    from lm_eval.models.huggingface import HFLM

    from did_megatron.evaluation.harness import HarnessModel

    folder, has_bos = tmp_path_factory.mktemp("source"), request.param != "byte-level"
    model = save_model(folder, "gpt2", n_positions=24, eos_token_id=int(has_bos))
    ends = save_metaspace_with_bos(folder) if has_bos else {"eos_token": "<|endoftext|>"}
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **ends).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.encode("a")[0] == 0) == has_bos
    return HarnessModel(str(folder), "cpu"), HFLM(model, tokenizer=tokenizer)


def test_log_likelihoods(models):
    ours, theirs = models
    pairs = [(f"The value{space}", "is returned") for space in (" ", "\n", " \n\t ", "\n\n")]
    pairs += [("", "The"), ("If th", "e name is"), (LONG, " and so on")]
    pairs += [(LONG[:end], " is") for end in range(25, 75, 2)]  # some just fit, and some just do not
    contexts = [LONG[:end] for end in range(3, 15)]
    pairs += zip(contexts, theirs.generate_until(asked(*((one, {"max_gen_toks": 2}) for one in contexts))), strict=True)
    pairs = [pair for pair in pairs if not pair[0] or theirs._encode_pair(*pair)[1]]  # or theirs would fail
    expected = theirs.loglikelihood(asked(*pairs))
    assert any(is_greedy for _, is_greedy in expected)
    assert ours.loglikelihood(asked(*pairs)) == [(pytest.approx(x, abs=1e-4), y) for x, y in expected]


def test_rolling_log_likelihoods(models):
    ours, theirs = models
    texts = asked(*((LONG[:end],) for end in (1, *range(30, 70, 3), None)))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"until": ["\n"], "max_gen_toks": 9},  # says nothing of sampling, which means greedy
        {"until": ["e", " a"], "max_new_tokens": 20, "do_sample": False, "temperature": 0.7},
    ],
)
def test_generations(models, options):
    ours, theirs = models
    requests = asked(*((context, options) for context in ("The value", "If ", "Or\n", LONG)))
    assert ours.generate_until(requests) == theirs.generate_until(requests)

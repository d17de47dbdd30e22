"""Our ids, ends and scores against transformers', for random tokenizers of each kind and any real ones in the cache."""

import json
import random

import huggingface_hub
import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import did_megatron
from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.launchers.demo_text import sentences
from helpers import examples_in, slow, write_records

KINDS = ("byte-level", "metaspace", "wordpiece", "unigram")
REAL = (
    *("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"),
    *("openai-community/gpt2", "google-t5/t5-small", "google/flan-t5-small", "google-bert/bert-base-uncased"),
    *("google-bert/bert-base-cased", "google-bert/bert-base-multilingual-cased", "FacebookAI/roberta-base"),
    *("FacebookAI/xlm-roberta-base", "facebook/bart-large-cnn", "openai/whisper-tiny"),
    *("sentence-transformers/all-mpnet-base-v2", "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen3-0.6B"),
)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}({{ m.reasoning_content }}) "
    "{% endif %}{{ m.content }}{{ eos_token or sep_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_random_tokenizer(folder, kind, seed):
    """Its declared ends have odd spellings, beside familiar ones that are decoys. One token is only in its config."""
    import transformers

    rng = random.Random(f"{kind}{seed}")
    specials = ["<unk>", *rng.sample(["<s>", "</s>", "<|endoftext|>", "<rise>", "<rest>", "<halt>"], 6)]
    options = {"vocab_size": rng.randrange(330, 400), "special_tokens": specials, "show_progress": False}
    scheme = rng.choice(["first", "always", "never"])
    if kind == "byte-level":
        core = tokenizers.Tokenizer(models.BPE())
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=rng.random() < 0.5)
        core.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    elif kind == "wordpiece":
        core = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        core.normalizer = normalizers.BertNormalizer(lowercase=rng.random() < 0.5)
        core.pre_tokenizer, core.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(**options)
    else:
        core = tokenizers.Tokenizer(models.Unigram() if kind == "unigram" else models.BPE(unk_token="<unk>"))
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        core.decoder = decoders.Metaspace(prepend_scheme=scheme)
        trainer = (
            trainers.UnigramTrainer(unk_token="<unk>", **options)
            if kind == "unigram"
            else trainers.BpeTrainer(**options)
        )
    core.train_from_iterator([*sentences()[:60], "user: assistant: system: (é)\n=12"], trainer)
    if rng.random() < 0.5:
        core.post_processor = processors.TemplateProcessing(
            "<rise> $A", special_tokens=[("<rise>", specials.index("<rise>"))]
        )
    added = {str(core.get_vocab_size()): {"content": "[grams]", "special": False}}
    config = {"bos_token": "<rise>", "eos_token": "<rest>", "added_tokens_decoder": added, "chat_template": TEMPLATE}
    folder.mkdir()
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    return transformers.AutoTokenizer.from_pretrained(folder)


def save_llama(folder, theirs, **changes):
    import transformers

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(theirs), "bos_token_id": theirs.bos_token_id, "eos_token_id": theirs.eos_token_id}
    config = transformers.LlamaConfig(max_position_embeddings=128, initializer_range=0.3, **shape | ids | changes)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    model.save_pretrained(folder)
    return model


def random_texts(rng, count):
    pieces = [*" ".join(sentences()[:10]).split(), " ", " ", "  ", "\n", "\n\n", "[grams]", "é", "=", "12", "☕"]
    return [rng.choice(["", " "]).join(rng.choices(pieces, k=rng.randrange(1, 6))) for _ in range(count)]


def assert_same_ids(did, tmp_path, name, theirs, seed):
    def prepared(records):
        out = tmp_path / next(iter(records[0]))
        did(
            "prepare",
            write_records(tmp_path / "in.jsonl", records),
            "--out",
            out,
            "--tokenizer",
            name,
            "--allow-unknown",
        )
        return examples_in(out)

    def ids(text):
        return theirs(text, add_special_tokens=False).input_ids

    texts = random_texts(random.Random(seed), 60)
    assert [tokens for tokens, _ in prepared([{"text": text} for text in texts])] == list(map(ids, texts))
    info = Dataset(tmp_path / "text").tokenizer.info
    assert info.vocab_size == len(theirs)
    assert info.separator == (theirs.sep_token_id if theirs.eos_token is None else theirs.eos_token_id)
    assert info.bos == theirs.convert_tokens_to_ids(theirs.bos_token or theirs.cls_token or theirs.eos_token)

    pairs = list(zip(texts[::2], texts[1::2], strict=True))
    found = prepared([{"prompt": prompt, "completion": response} for prompt, response in pairs])
    for (tokens, given), (prompt, response) in zip(found, pairs, strict=True):
        assert tokens == ids(prompt + response)
        assert tokens[:given] == ids(prompt)[:given]
        assert given == min(len(tokens), len(ids(prompt))) or tokens[given] != ids(prompt)[given]

    if not theirs.chat_template:
        return
    chats = [
        [{"role": "user", "content": asked}, {"role": "assistant", "content": answer, "reasoning_content": thought}]
        for asked, answer, thought in zip(texts[::3], texts[1::3], texts[2::3], strict=True)
    ]
    for (tokens, _), chat in zip(prepared([{"messages": chat} for chat in chats]), chats, strict=True):
        expected = theirs.apply_chat_template(chat)["input_ids"]
        assert tokens == expected[expected[0] == info.bos :]


@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_random_tokenizer_gives_the_ids_of_transformers(did, tmp_path, kind, seed):
    theirs = save_random_tokenizer(tmp_path / "tokenizer", kind, seed)
    assert_same_ids(did, tmp_path, tmp_path / "tokenizer", theirs, seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_a_real_tokenizer_gives_the_ids_of_transformers(did, tmp_path, name):
    import transformers

    if not isinstance(huggingface_hub.try_to_load_from_cache(name, "tokenizer.json"), str):
        pytest.skip(f"the tokenizer of {name} is not in the Hugging Face cache")
    assert_same_ids(did, tmp_path, name, transformers.AutoTokenizer.from_pretrained(name), 0)


def their_score(model, theirs, prompt, text):
    ids, given = [*theirs(prompt + text).input_ids, theirs.eos_token_id], len(theirs(prompt).input_ids)
    log_probs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return sum(float(log_probs[place - 1, ids[place]]) for place in range(given, len(ids)))


@pytest.mark.parametrize("seed", [0, slow(1)])
@pytest.mark.parametrize("kind", [KINDS[0], *map(slow, KINDS[1:])])
def test_a_source_and_its_export_score_and_write_as_in_transformers(did, tmp_path, kind, seed):
    import transformers

    theirs = save_random_tokenizer(source := tmp_path / "source", kind, seed)
    model = save_llama(source, theirs)
    did("export", source, "--out", tmp_path / "export")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export", trust_remote_code=False)
    assert exported("The value").input_ids == theirs("The value").input_ids
    chat = theirs.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    for folder in (source, tmp_path / "export"):
        ours = did_megatron.load(folder, "cpu")
        for prompt, text in [("Loaves=", "12"), ("The value", " is [grams] here.")]:
            expected = their_score(model, theirs, prompt, text)
            assert ours.score(text, prompt=prompt).log_prob == pytest.approx(expected, abs=1e-3)
        assert greedy_answer(folder, "Hi") == their_answer(model, theirs, chat)


def greedy_answer(folder, message):
    from did_megatron.data_pipeline.chat import ChatFormat, Message
    from did_megatron.generation.answers import chat_prompt

    model = did_megatron.load(folder, "cpu")._inference
    prompt = chat_prompt(model, ChatFormat(model.tokenizer), [Message("user", message)])
    (sample,) = model.fill([prompt], model.sampler_settings(temperature=0, max_tokens=6), 0)
    return sample.tokens[len(prompt) :]


def their_answer(model, theirs, ids):
    written = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=6)[0, len(ids) :].tolist()
    return written[: -1 if written[-1] == theirs.eos_token_id else None]


def test_a_bos_that_only_the_template_writes_is_read_and_none_is_added_to_a_template_without(tmp_path):
    import transformers

    for adds_bos in (False, True):
        save_random_tokenizer(folder := tmp_path / str(adds_bos), "byte-level", 0)
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        theirs.add_bos_token = adds_bos
        theirs.chat_template = TEMPLATE.removeprefix("{{ bos_token }}" * adds_bos)
        theirs.save_pretrained(folder)
        chat = theirs.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
        assert (chat[0] == theirs.bos_token_id) != (theirs("Hi").input_ids[0] == theirs.bos_token_id)
        assert their_answer(save_llama(folder, theirs), theirs, chat) == greedy_answer(folder, "Hi")


def test_every_end_token_of_the_generation_config_stops_a_sample(did, tmp_path):
    theirs = save_random_tokenizer(source := tmp_path / "source", "byte-level", 0)
    model, ids = save_llama(source, theirs), torch.tensor([theirs("The value").input_ids])
    written = model.generate(ids, do_sample=False, max_new_tokens=8)[0, ids.shape[1] :].tolist()
    model.generation_config.eos_token_id = [theirs.eos_token_id, written[3]]
    model.save_pretrained(source)
    expected = model.generate(ids, do_sample=False, max_new_tokens=8)[0, :-1].tolist()
    did("export", source, "--out", tmp_path / "export")
    for folder in (source, tmp_path / "export"):
        (sample,) = did_megatron.load(folder, "cpu").generate(prompt="The value", temperature=0, max_tokens=8)
        assert sample.tokens == expected[expected[0] == theirs.bos_token_id :]


def test_a_tied_head_is_compared_in_every_row(did, tmp_path):
    theirs = save_random_tokenizer(source := tmp_path / "source", "byte-level", 0)
    model = save_llama(source, theirs)
    model.lm_head.weight.copy_(model.model.embed_tokens.weight)
    model.lm_head.weight[-1, -1] += 1
    model.save_pretrained(source)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert "that is not its embedding" in did("sample", source, status=2).err


def test_the_same_ids_saved_in_another_way_are_the_same_tokenizer(did, tmp_path):
    from did_megatron.data_pipeline.examples import Cutting
    from did_megatron.data_pipeline.stream import Stream
    from did_megatron.errors import InputError

    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(sentences()[:9], 300, special_tokens=["<|endoftext|>", "<rest>"], show_progress=False)
    (folder := tmp_path / "tokenizer").mkdir()
    core.save(str(folder / "tokenizer.json"))
    texts = write_records(tmp_path / "in.jsonl", [{"text": "The value"}])
    did("prepare", texts, "--out", tmp_path / "alone", "--tokenizer", folder)
    for name, eos in [("same", "<|endoftext|>"), ("other", "<rest>")]:
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
        did("prepare", texts, "--out", tmp_path / name, "--tokenizer", folder)
    mix = Stream(f"1:{tmp_path}/alone,1:{tmp_path}/same", Cutting("variable", 16), 0)
    assert len({dataset.tokenizer.info.file.sha256 for dataset in mix.datasets}) == 2
    with pytest.raises(InputError, match="was prepared with the tokenizer"):
        Stream(f"1:{tmp_path}/alone,1:{tmp_path}/other", Cutting("variable", 16), 0)


@pytest.mark.parametrize("prompt", ["The value ", "The value\n\n", "The value", "The value\n"])
def test_a_prompt_is_sampled_with_the_ids_that_it_was_trained_with(did, tmp_path, prompt):
    from did_megatron.generation.templates import Template

    save_random_tokenizer(tmp_path / "tokenizer", "byte-level", 0)
    records = write_records(
        tmp_path / "in.jsonl", [{"prompt": prompt, "completion": ", the" if prompt[-1] == "e" else "the"}]
    )
    did("prepare", records, "--out", tmp_path / "out", "--tokenizer", tmp_path / "tokenizer")
    ((tokens, given),) = examples_in(tmp_path / "out")
    template = Template.of_prompt(prompt, Dataset(tmp_path / "out").tokenizer)
    assert template.tokens[0] == tokens[:given]

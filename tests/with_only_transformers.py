"""Opens exports as someone would who has only torch and transformers: `python THIS INPUTS.pt OUTPUTS.pt`."""

import sys
import tempfile

for name in ("did_megatron", "pydantic", "megatron", "deepspeed", "accelerate", "sklearn", "scipy", "datasets"):
    sys.modules[name] = None  # so that importing it fails

import torch  # noqa: E402
from transformers import AutoModel, AutoTokenizer  # noqa: E402


def opened(folder):
    model, info = AutoModel.from_pretrained(folder, trust_remote_code=True, dtype="float32", output_loading_info=True)
    assert not any(info.values()), info
    return model, AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def attempt(function):
    try:
        return function().tolist()
    except ValueError as error:
        return str(error)


def results_of(folder, asked):
    (model, tokenizer), found = opened(folder), {}
    for side in ("right", "left"):
        batch = tokenizer(asked["prompts"], return_tensors="pt", padding=True, padding_side=side)
        outputs, is_real = model(**batch, noise=torch.tensor(asked["noise"])), batch.attention_mask.bool()
        assert not outputs.logits[~is_real].any()
        found[side] = {name: rows[is_real] for name, rows in outputs.items()} | {"ids": batch.input_ids[is_real]}
    found["generated"] = attempt(lambda: model.generate(**batch, **asked["options"])[:, batch.input_ids.shape[1] :])
    blanks = model.encode_templates(tokenizer, asked["templates"])
    found["infilled"] = attempt(lambda: model.infill(**blanks, **asked["options"]))
    template, options = asked["steered"]
    found["steered"] = attempt(lambda: model.infill(**model.encode_templates(tokenizer, template), **options))
    found["chat"] = tokenizer.apply_chat_template(asked["messages"], add_generation_prompt=True)["input_ids"]
    found["ends"] = tokenizer.bos_token_id, tokenizer.eos_token_id
    if folder in asked["saved_again"]:
        with tempfile.TemporaryDirectory() as copy:
            model.save_pretrained(copy)
            tokenizer.save_pretrained(copy)
            model, tokenizer = opened(copy)
            again = model(**tokenizer(asked["prompts"], return_tensors="pt", padding=True), noise=asked["noise"])
            found["is_same_when_saved_again"] = again.logits.equal(outputs.logits)
    return found


asked = torch.load(sys.argv[1])
with torch.no_grad():
    torch.save({name: results_of(folder, asked) for name, folder in asked["folders"].items()}, sys.argv[2])

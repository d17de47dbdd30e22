"""Uses exports as someone would who has only torch, transformers, accelerate and peft: `python THIS IN.pt OUT.pt`."""

import sys

for name in ("did_megatron", "pydantic", "megatron", "deepspeed", "sklearn", "scipy", "datasets", "mlflow", "wandb"):
    sys.modules[name] = None  # so that importing it fails

import torch  # noqa: E402
import transformers  # noqa: E402
from peft import LoraConfig, get_peft_model  # noqa: E402

torch.set_num_threads(1)


def opened(folder, trust=True):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trust)
    return model, transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)


def loss_and_gradients(folder, rows, seed):
    """Through the stock collator, on either side, and the second time with gradient checkpointing."""
    model, tokenizer = opened(folder)
    results = []
    for tokenizer.padding_side in ("left", "right"):
        model.train().zero_grad()
        loss = model(**transformers.DataCollatorForSeq2Seq(tokenizer)([dict(row) for row in rows]), seed=seed).loss
        loss.backward()
        gradients = {name.removeprefix("network."): weight.grad for name, weight in model.named_parameters()}
        results.append((loss.item(), gradients))
        model.gradient_checkpointing_enable()
    return results


def tuned(folder, out, pairs, steps, scoring):
    """Teaches the pairs through LoRA, saves the merged model, and returns its answers and scores."""
    model, tokenizer = opened(folder)
    rows = []
    for question, answer in pairs:
        given, ids = (tokenizer(text).input_ids for text in (question, question + answer))
        rows.append(
            {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * len(given) + ids[len(given) :]}
        )
    transformers.set_seed(0)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    options = {
        "max_steps": steps,
        "learning_rate": 6e-3,
        "per_device_train_batch_size": 40,
        "warmup_steps": steps // 10,
    }
    options |= {"report_to": [], "save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "logging_steps": 10**6}
    options |= {"gradient_checkpointing": steps < 10}
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer = transformers.Trainer(model, transformers.TrainingArguments(out, **options), collator, rows * 10, rows)
    trainer.train()
    evaluated = trainer.evaluate()["eval_loss"]
    questions = tokenizer([question for question, _ in pairs], return_tensors="pt", padding=True)
    adapted = model.eval().generate(**questions, do_sample=False, steps=32)
    model = model.merge_and_unload()
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    written = model.generate(**questions, do_sample=False, steps=32)
    with torch.no_grad():
        batches = (collator([dict(row) for _ in scoring["noise"]]) for row in rows[:3])
        nats = [model(**batch, **scoring).nats for batch in batches]
    answers = tokenizer.batch_decode(written[:, questions.input_ids.shape[1] :], skip_special_tokens=True)
    return {"answers": answers, "nats": nats, "eval_loss": evaluated, "is_merge_exact": written.equal(adapted)}


def merged(first, second, out):
    """The mean of two exports, saved in shards, and with no tokenizer beside it."""
    (model, _), (other, _) = map(opened, (first, second))
    theirs = other.state_dict()
    model.load_state_dict({name: (value + theirs[name]) / 2 for name, value in model.state_dict().items()})
    model.save_pretrained(out, max_shard_size="40KB")


def native(folder, ids, out):
    model, tokenizer = opened(folder, trust=False)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
    with torch.no_grad():
        return type(model).__name__, model(torch.tensor([ids])).logits[0]


class Collecting(transformers.generation.BaseStreamer):
    def __init__(self):
        self.parts = []

    def put(self, value):
        self.parts.append(value.flatten().tolist())

    def end(self):
        self.parts.append(None)


def generated(folder):
    model, tokenizer = opened(folder)
    inputs = tokenizer(["The"], return_tensors="pt")

    def new(**options):
        try:
            return model.generate(**inputs, **{"seed": 0, "steps": 6} | options)[
                :, inputs.input_ids.shape[1] :
            ].tolist()
        except ValueError as error:
            return str(error)

    def only_sevens(_, scores):
        return scores.masked_fill(torch.arange(scores.shape[1]) != 7, -torch.inf)

    config = transformers.GenerationConfig(do_sample=True, top_p=0.9, max_new_tokens=5, num_return_sequences=3)
    found = {"whole": new(eos_token_id=[]), "by config": new(generation_config=config, eos_token_id=[])}
    found["ended"] = new(eos_token_id=[found["whole"][0][2]], streamer=(streamer := Collecting()))
    found["streamed"] = streamer.parts
    found["greedy"] = [new(do_sample=False, seed=seed, eos_token_id=[]) for seed in (0, 1)]
    found["processed"] = new(logits_processor=transformers.LogitsProcessorList([only_sevens]), max_length=8)
    refused = ({"num_beams": 2}, {"generation_config": transformers.GenerationConfig(repetition_penalty=1.2)})
    found["refused"] = [new(**options) for options in (*refused, {"min_new_tokens": 3})]
    found["neutral"] = new(num_beams=1, use_cache=True, top_k=0, stopping_criteria=[], eos_token_id=[])
    pipe = transformers.pipeline("text-generation", folder, trust_remote_code=True, device="cpu")
    asked = ("The", [{"role": "user", "content": "Hi"}])
    found["piped"] = [pipe(one, do_sample=False, steps=6)[0]["generated_text"] for one in asked]
    return found


asked = torch.load(sys.argv[1])
torch.save({name: globals()[function](*arguments) for name, (function, *arguments) in asked.items()}, sys.argv[2])

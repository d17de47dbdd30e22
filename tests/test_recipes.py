import pytest

from did_megatron.errors import InputError
from did_megatron.launchers.cli import main
from did_megatron.launchers.key_reference import reference_page
from did_megatron.recipes.loading import load_recipe
from did_megatron.recipes.yaml_files import shipped_names
from helpers import ROOT, forked, metrics, objective_of, slow


def planned_parameters(name):
    recipe = load_recipe(name, ["data.train=x"])
    return objective_of(recipe, recipe.data.assumed_vocab_size).architecture.parameters


# GPT-2's own counts, as transformers gives them, with its layers and width.
@pytest.mark.parametrize(
    ("size", "gpt2", "layers", "width"),
    [("small", 124_439_808, 12, 768), ("medium", 354_823_168, 24, 1024), ("large", 774_030_080, 36, 1280)],
)
def test_the_papers_recipes_are_gpt2s_sizes(size, gpt2, layers, width):
    # No learned positions and no biases in attention; an untied head, and two vectors for pinned tokens.
    shared = gpt2 - 1024 * width - layers * 4 * width + 50_257 * width + 2 * width
    assert planned_parameters(f"radd-{size}") == shared + width  # MASK
    assert planned_parameters(f"{size}-fixed") == shared + width  # the rate
    berts_vocabulary = 2 * (30_522 - 50_257) * width
    adaln = 129 * (6 * layers + 2) * width + (257 + 129) * 128
    assert planned_parameters(f"{size}-variable") == shared + width + 1 + berts_vocabulary + adaln


@pytest.mark.parametrize("name", ["1.1b", "smdm-1.1b", "gsm8k"])
def test_the_large_recipes_have_the_papers_1028_million_weights_besides_their_embeddings(name):
    assert planned_parameters(name) - 2 * 32_000 * 1792 == pytest.approx(1.028e9, rel=2e-3)


def _take_a_step_of_each(names, folder, data):
    shrunk = "model.layers=1 model.width=16 model.heads=2 model.kv_heads=null model.mlp_width=24 data.seq_len=24"
    quick = "train.batch_size=3 train.batch_ramp=0 train.steps=1 run.device=cpu log.mlflow=false eval.samples=0"
    for name in names:  # 1.1b comes before those that start from its weights
        paths = [
            f"run.dir={folder / name}",
            f"data.train={data}",
            *[f"run.init_from={folder}/1.1b"] * (name in ("convert", "convert-blocks", "gsm8k")),
        ]
        assert main(["train", name, *paths, *shrunk.split(), *quick.split()]) == 0


@pytest.mark.parametrize("names", [["1.1b", "convert", "small-fast"], slow(shipped_names())])
def test_each_shipped_recipe_takes_a_step_when_shrunk(names, data, tmp_path):
    result = forked(_take_a_step_of_each, names, tmp_path, data)
    assert result.statuses == [0], result.stderr
    for name in names:
        (line,) = metrics(tmp_path / name)
        assert (line["skipped_steps"], line["loss"] > 1, line["grad_norm"] > 0) == (0, True, True), name


def test_overrides_take_the_type_of_their_key():
    changes = ["data.train=0012", "run.dir=a=b: $(c) #d", "optimizer.lr=1e-4", "train.ema_decay=null", "log.mlflow=off"]
    recipe = load_recipe("tiny", changes)
    assert (recipe.data.train, recipe.run.dir) == ("0012", "a=b: $(c) #d")
    assert (recipe.optimizer.lr, recipe.train.ema_decay, recipe.log.mlflow) == (1e-4, None, False)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "unknown key train.step; the nearest is train.steps"),
        ("train.lr=3", "the nearest is optimizer.lr"),
        ("seed=3", "the nearest is run.seed"),
        ("train.steps", "write key=value"),
        ("train.steps=0", "train.steps=0: should be greater than or equal to 1"),
        ("train.steps=true", "train.steps=true: should be a valid integer"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("data.mode=fix", "data.mode=fix: should be 'fixed' or 'variable'"),
        ("model.heads=5", "model.heads could be 1, 2, 4, 8, 16, 32"),
        ("parallel.tp=3", "parallel.tp=3 must divide the 4 heads.*could be 1, 2, 4$"),
        ("parallel.tp=4 model.mlp_width=10", "parallel.tp could be 1, 2$"),
        ("parallel.pp=3", "parallel.pp=3 must divide the 4 layers; parallel.pp could be 1, 2, 4$"),
        ("parallel.pp=2 parallel.interleave=4", "parallel.interleave could be 1, 2$"),
        ("parallel.pp=2 parallel.zero=2", "set parallel.zero=1, or parallel.pp=1"),
        ("parallel.zero=0", "parallel.zero=0: should be greater"),
        ("parallel.offload=true kernels.optimizer=apex", "set kernels.optimizer=torch"),
        ("train.steps=null", "one of train.steps, train.tokens, train.epochs, train.flops must be set"),
        ("log.mlflow_uri=http://me:secret@localhost", "may not hold a login"),
    ],
)
def test_bad_overrides_are_refused_by_name(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("tiny", ["data.train=x", *override.split()])


def test_the_data_and_the_recipe_must_be_named():
    with pytest.raises(InputError, match=r"data\.train is required"):
        load_recipe("tiny")
    with pytest.raises(InputError, match=r"no recipe 'tinny'.*small-fixed"):
        load_recipe("tinny")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_extends_another_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "base.yaml").write_text("extends: tiny\ntrain: {steps: 7, batch_size: 3}\n")
    text = "train.steps: 9\nextends: base.yaml\nmodel:\noptimizer:\n  lr: 1e-5  # mine\ndata:\n  train: café\n"
    (tmp_path / "mine.yaml").write_text(text, encoding=encoding, newline=newline)
    recipe = load_recipe(str(tmp_path / "mine.yaml"))
    assert (recipe.train.steps, recipe.train.batch_size, recipe.model.layers) == (9, 3, 4)
    assert (recipe.optimizer.lr, recipe.data.train, recipe.run.dir) == (1e-5, "café", "runs/mine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  steps: 1\n  stepz: 2", "line 3: unknown key train.stepz"),
        ("train:\n  steps: 1\ntrain:\n  steps: 2", "line 4: train.steps is set twice"),
        ("train:\n  steps: [1]", "train.steps takes a single value"),
        ("train:\n  steps: 1\n  flops: 1e9", "train.steps and train.flops say the same thing"),
        ("train: 3", "unknown key train"),
        ("train: {", "not valid YAML"),
        ("", "not a recipe"),
        ("extends: bad.yaml", "extends itself"),
        pytest.param("#" * 100_000, "over the limit", id="huge"),
    ],
)
def test_bad_files_are_refused(text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(str(tmp_path / "bad.yaml"))


def test_the_page_of_keys_is_current():
    assert (ROOT / "docs" / "recipe-keys.md").read_text(encoding="utf-8") == reference_page(), "run `make docs`"

import json
import shutil

import jax
import numpy as np
import pytest
from run_support import names, train

import geopo
from geopo import GeopoError
from geopo.cli import main
from geopo.models import tiny
from geopo.models.decoder import Decoder
from geopo.models.meshes import make_mesh
from geopo.models.pretrained import Pretrained
from geopo.settings import MeshSettings
from geopo.training import exporting
from geopo.training.checkpoints import Checkpoints
from geopo.training.saved import saved_config
from geopo.workdir import Workdir

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048}
SHAPES = {
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": False, "rope_theta": 50.0},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "rope_scaling": YARN},
    "llama": {"tie_word_embeddings": False},
}


def weights(folder, step):
    return jax.tree.map(np.asarray, Checkpoints(Workdir(folder)).weights_on_disk(step))


def assert_equal(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def assert_same_logits(run, step, output, overrides):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = Pretrained.open("tiny", overrides)
    mesh = make_mesh(MeshSettings(), model.architecture, jax.devices()[:1])
    decoder = Decoder(model.architecture, mesh, np.float32)
    shapes = model.weight_shapes(decoder, np.float32)
    params = Checkpoints(Workdir(run)).restore(step, "params", shapes)
    tokens = np.random.default_rng(0).integers(258, size=(1, 16))
    hidden = jax.jit(decoder.hidden_states)(
        params, tokens, np.arange(16)[None], np.full((1, 16), 16)
    )
    theirs, loading = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(loading.values())
    assert theirs.config.architectures == [type(theirs).__name__]
    with torch.no_grad():
        logits = theirs.double()(torch.tensor(tokens)).logits.numpy()
    np.testing.assert_allclose(decoder.logits(decoder.head(params), hidden), logits, atol=1e-5)
    chat = [{"role": "user", "content": "1 + é"}]
    expected = model.tokenizer.apply_chat_template(chat)["input_ids"]
    assert AutoTokenizer.from_pretrained(output).apply_chat_template(chat)["input_ids"] == expected
    assert theirs.generation_config.eos_token_id == [256]
    assert_equal(Pretrained.open(str(output)).load(decoder, np.float32), params)


def test_tiny_gives_the_same_logits(finished_run, tmp_path):
    main(["export", f"--workdir={finished_run}", f"--output={tmp_path}", "--step=1"])
    assert_same_logits(finished_run, 1, tmp_path, {})


@pytest.mark.parametrize(
    "shape", ["qwen2", *(pytest.param(s, marks=pytest.mark.slow) for s in ("qwen3", "llama"))]
)
def test_other_shapes_give_the_same_logits_from_shards(shape, tmp_path):
    train(tmp_path / "run", model__overrides=SHAPES[shape], steps=1)
    geopo.export(tmp_path / "run", tmp_path / "hf", shard_bytes=50_000)
    assert len(list(tmp_path.glob("hf/model-*.safetensors"))) > 4
    assert_same_logits(tmp_path / "run", 1, tmp_path / "hf", SHAPES[shape])
    config = json.loads((tmp_path / "hf/config.json").read_text())
    old_spelling = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    assert old_spelling | (config["rope_scaling"] or {}) == config["rope_parameters"]


def test_only_the_same_run_s_export_is_replaced(run_copy, tmp_path):
    from safetensors.numpy import load_file

    output = tmp_path / "hf"
    geopo.export(run_copy, output, shard_bytes=50_000)
    geopo.export(run_copy, output, dtype="float16")
    assert [name for name in names(output) if "safetensors" in name] == ["model.safetensors"]
    assert {v.dtype.name for v in load_file(output / "model.safetensors").values()} == {"float16"}
    assert json.loads((output / "config.json").read_text())["dtype"] == "float16"
    (output / "notes.txt").touch()
    for folder, cause in [
        (output, "notes.txt"),
        (run_copy, "holds"),
        (output / "notes.txt", "Not"),
    ]:
        with pytest.raises(GeopoError, match=cause):
            geopo.export(run_copy, folder)
    (output / "notes.txt").unlink()
    record = Workdir(run_copy).read_record() | {"id": "other"}
    (run_copy / "run.json").write_text(json.dumps(record))
    with pytest.raises(GeopoError, match="another run"):
        geopo.export(run_copy, output)


def test_a_failed_export_leaves_the_earlier_one(finished_run, tmp_path, monkeypatch):
    geopo.export(finished_run, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def fill_the_disk(folder, *_):
        (folder / "model.safetensors").touch()
        raise OSError("No space left on device")

    monkeypatch.setattr(exporting, "write_weights", fill_the_disk)
    with pytest.raises(GeopoError, match="No space"):
        geopo.export(finished_run, tmp_path, step=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_a_relative_model_folder_serves_from_anywhere(finished_run, tmp_path, monkeypatch):
    geopo.export(finished_run, tmp_path / "base", dtype="bfloat16")
    (tmp_path / "base/generation_config.json").write_text('{"eos_token_id": 257}')
    monkeypatch.chdir(tmp_path)
    train("run", model__name="base", objective__kl=0.5, steps=1)
    monkeypatch.chdir(tmp_path / "run")
    assert saved_config(Workdir(".")).model.name == str(tmp_path / "base")
    assert len(train(".", model__name="../base", objective__kl=0.5)) == 2
    shutil.rmtree(tmp_path / "base")
    geopo.export(".", "../hf")
    exported = Pretrained.open("../hf")
    assert exported.generation["eos_token_id"] == [256, 257]
    assert exported.tokenizer.chat_template == tiny.CHAT_TEMPLATE


def test_a_fork_starts_from_a_step_and_outlives_its_source(run_copy, tmp_path):
    fork, start = tmp_path / "fork", weights(run_copy, 1)
    settings = {"init_from": f"{run_copy}@1", "optimizer__learning_rate": 0, "objective__kl": 0.5}
    (row,) = train(fork, steps=1, **settings)
    assert row["step"] == 1 and row["kl"] > 1e-5  # π₀ is still the model's own
    shutil.rmtree(run_copy)
    train(fork, **settings)
    assert_equal(weights(fork, 2), start)
    assert Workdir(fork).read_record()["forked_from"] == f"{run_copy}@1"


def test_a_fork_names_what_does_not_fit(finished_run, tmp_path):
    with pytest.raises(GeopoError, match=r"init_from: .* not of 9"):
        train(tmp_path, init_from=f"{finished_run}@9")
    with pytest.raises(GeopoError, match=r"'tiny' in layers \(2 there, 1 here\)"):
        train(tmp_path, init_from=str(finished_run), model__overrides={"num_hidden_layers": 1})


@pytest.mark.slow
def test_forks_gain_and_lose_a_value_head(finished_run, tmp_path):
    train(tmp_path / "ppo", init_from=str(finished_run), objective__name="ppo", steps=1)
    with_head = weights(tmp_path / "ppo", 1)
    assert with_head.pop("value").any()
    assert geopo.load_rollout(tmp_path / "ppo").rows
    geopo.export(tmp_path / "ppo", tmp_path / "hf")
    still = {"optimizer__learning_rate": 0, "objective__kl": 0.5}
    train(tmp_path / "back", init_from=str(tmp_path / "ppo"), steps=1, **still)
    assert_equal(weights(tmp_path / "back", 1), with_head)

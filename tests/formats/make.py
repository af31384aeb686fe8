"""Write the fixtures of the current format, with their predictions: python -m tests.formats.make OUTPUT_DIRECTORY."""

import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image

from lightning_ensemble import BoundarySetCallback, FilterTrainingCallback
from lightning_ensemble.cli.main import main
from tests.formats.scenarios import PREDICT_ARGUMENTS, SCENARIOS
from tests.helpers import make_trainer

SMALL_RUN = ["filters.width=4", "filters.versions=2", "trainer.max_epochs=6", "logger=none", "data.val_fraction=0.3"]
FOLDS = ["data.folds=2", "filters.sources=auto", "decision.optimize=f1"]
TINY_TRANSFORMER = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
WORDS = {"billing": ["invoice", "refund", "card", "late"], "shipping": ["parcel", "courier", "box", "late"]}


def write_checkpoints():
    expected = {}
    for name, scenario in SCENARIOS.items():
        torch.manual_seed(0)
        model, filters, boundary = (
            scenario.make_model(),
            FilterTrainingCallback(scenario.settings),
            BoundarySetCallback(),
        )
        trainer = make_trainer(filters, boundary, max_epochs=4)
        trainer.fit(model, scenario.make_data())
        trainer.save_checkpoint(f"{name}.ckpt")
        inputs, predictor = scenario.make_samples(16, seed=2)[0], filters.predictor(model)
        expected[name] = {
            "inputs": inputs,
            "prediction": predictor.predict(inputs, **PREDICT_ARGUMENTS)._asdict(),
            "per_class_label_set": predictor.predict(inputs, **PREDICT_ARGUMENTS, per_class=True).label_set,
            "samples": vars(boundary.samples),
            "val_samples": vars(boundary.val_samples),
            "history": boundary.history,
        }
    torch.save(expected, "expected.pt")


def write_unfinished_checkpoint():
    scenario, checkpoint = SCENARIOS["ensemble_rounds"], ModelCheckpoint(".", "rounds", every_n_epochs=3, save_top_k=-1)
    trainer = make_trainer(BoundarySetCallback(), checkpoint, max_epochs=4, enable_checkpointing=True)
    trainer.fit(scenario.make_model(), scenario.make_data())
    # ModelCheckpoint's own entry holds absolute paths.
    saved = torch.load("rounds.ckpt")
    torch.save(saved | {"callbacks": {"BoundarySetCallback": saved["callbacks"]["BoundarySetCallback"]}}, "rounds.ckpt")


def write_run(name, recipe, inputs, *overrides):
    main(["run", recipe, f"data.path={inputs}", f"output_dir={name}", *SMALL_RUN, "filters.sources=[]", *overrides])
    main(["predict", name, inputs, "--output", f"{name}-predictions.csv", "--coverage", "0.8", "--risk", "0.3"])
    shutil.rmtree(Path(name, "checkpoints"))
    for file_name in ("report.html", "samples.csv", "splits.csv"):
        Path(name, file_name).unlink()


def write_table_runs():
    rng, lines = random.Random(0), ["id;price;city;rooms;built;crp;weight;insured;extras;outcome"]
    for row in range(80):
        price = "" if row % 11 == 0 else f"{rng.uniform(1, 9) + 3 * (row % 2):.2f} €".replace(".", ",")
        city, rooms = rng.choice(["Köln", "KÖLN", "Lima", "NA", "none"]), rng.choice(["1", "01", "2,0", "2,50", "3+"])
        built, crp = f"{rng.randint(1, 28)}.{rng.randint(1, 12)}.2020", rng.choice(["<1,5", "2,5", "7"])
        weight, insured = f"{rng.randint(1, 99)}%", rng.choice(["TRUE", "false"])
        extras = "|".join(rng.sample(["lift", "pool", "garden"], rng.randint(1, 2)))
        lines.append(f"P{row};{price};{city};{rooms};{built};{crp};{weight};{insured};{extras};{'ab'[row % 2]}")
    Path("table.csv").write_text("\n".join(lines) + "\n", "utf-8")
    small_model = ["model.hidden=[4]", "model.members=2"]
    write_run("table", "table", "table.csv", *small_model)
    write_run("table-folds", "table", "table.csv", *FOLDS, *small_model)
    write_run("table-multi-label", "table", "table.csv", "data.target=extras", *small_model)
    write_run("table-rounds", "table", "table.csv", "boundary.rounds=2", "ensemble.members=2", *small_model)


def write_text_run():
    rng, teams = random.Random(0), list(WORDS) * 30
    rows = [f"{' '.join(rng.choices(WORDS[team], k=6))},{team}" for team in teams]
    Path("text.csv").write_text("\n".join(["message,team", *rows]) + "\n", "utf-8")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(WORDS["billing"] + WORDS["shipping"])]
    config = transformers.BertConfig(
        vocab_size=len(tokens), max_position_embeddings=16, intermediate_size=4, **TINY_TRANSFORMER
    )
    transformers.BertModel(config).save_pretrained("backbone")
    transformers.BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained("backbone")
    write_run("text", "text", "text.csv", "data.text=message", "model.name=./backbone")
    write_run("text-folds", "text", "text.csv", "data.text=message", "model.name=./backbone", *FOLDS)
    shutil.rmtree("backbone")


def write_image_runs():
    generator = np.random.default_rng(0)
    for name, offset in (("dark", 0), ("light", 60)):
        Path("photos", name).mkdir(parents=True)
        for index in range(12):
            pixels = generator.integers(0, 190, (9, 7, 3)) + offset
            Image.fromarray(pixels.astype("uint8")).save(f"photos/{name}/{index}.png")
    config = transformers.Dinov2Config(image_size=8, patch_size=4, mlp_ratio=1, **TINY_TRANSFORMER)
    transformers.Dinov2Model(config).save_pretrained("backbone")
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("backbone")
    write_run("images", "images", "photos", "data.image_size=8", "model.name=./backbone")
    write_run(
        "images-fine-tuned", "images", "photos", "data.image_size=8", "model.name=./backbone", "model.frozen=false"
    )
    shutil.rmtree("backbone")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    write_checkpoints()
    write_unfinished_checkpoint()
    write_table_runs()
    write_text_run()
    write_image_runs()

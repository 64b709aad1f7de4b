"""A SentencePiece model remembers the files that it was trained on, and an export must not name them."""

from pathlib import Path

from sentencepiece import sentencepiece_model_pb2

from ds_train.checkpoint.folder import Assets
from ds_train.config.recipe import Recipe


def forget_training_paths(recipe: Recipe, assets: Assets, folder: Path) -> None:
    """In the copy among the `assets`, which have been written to the folder."""
    if recipe.get("tokenizer") != "SentencepiecesTokenizer":
        return
    original = Path(recipe["tokenizer_conf"]["bpemodel"]).resolve()
    for name, source in assets.items():
        if isinstance(source, Path) and source.resolve() == original:
            model = sentencepiece_model_pb2.ModelProto.FromString(source.read_bytes())
            for field in ("input", "model_prefix"):
                model.trainer_spec.ClearField(field)
            for rules in ("normalizer_spec", "denormalizer_spec"):
                if model.HasField(rules):
                    getattr(model, rules).ClearField("normalization_rule_tsv")
            (folder / name).write_bytes(model.SerializeToString())

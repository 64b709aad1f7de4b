"""A user's own model class, for `remote_code`."""

from funasr.models.transformer.model import Transformer
from funasr.register import tables


@tables.register("model_classes", "CountingTransformer")
class CountingTransformer(Transformer):
    """Hears in each clip one "a" for every clip of its batch, so that its errors are known beforehand."""

    def inference(self, data_in, key, **options):
        return [{"key": name, "text": "a" * len(key)} for name in key], {}

"""FunASR's modules in which helpers are replaced: those that take a mask or an accuracy that is on the device."""

MODELS = tuple(
    f"funasr.models.{family}.model"
    for family in (
        "bicif_paraformer",
        "contextual_paraformer",
        "fsmn_kws",
        "fun_asr_nano",
        "paraformer",
        "paraformer_streaming",
        "seaco_paraformer",
        "sense_voice",
        "transformer",
    )
)
ENCODERS = tuple(
    f"funasr.models.{family}.encoder"
    for family in ("branchformer", "conformer", "e_branchformer", "sanm", "transformer")
)
DECODERS = ("funasr.models.paraformer.decoder", "funasr.models.transformer.decoder", "funasr.models.scama.utils")
NORMALIZERS = ("funasr.models.normalize.global_mvn", "funasr.models.normalize.utterance_mvn")

"""flan-t5-small on one sentence. Needs `pip install transformers`, and downloads 300 MB once.

stablab audit examples/audit/flan_t5.py:build --dtype float16
"""

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google/flan-t5-small"


def build():
    model, tokenize = (
        AutoModelForSeq2SeqLM.from_pretrained(NAME),
        AutoTokenizer.from_pretrained(NAME),
    )
    source = tokenize("Translate to German: The old bridge could be saved.", return_tensors="pt")
    labels = tokenize("Die alte Brücke konnte gerettet werden.", return_tensors="pt").input_ids
    return model, {**source, "labels": labels, "use_cache": False}

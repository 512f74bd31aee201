"""distilgpt2 on one sentence. Needs `pip install transformers`, and downloads 350 MB once.

stablab audit examples/audit/distilgpt2.py:build
"""

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
SENTENCE = "The committee met on Tuesday to decide whether the old bridge could be saved."


def build():
    model = AutoModelForCausalLM.from_pretrained(NAME)
    tokens = AutoTokenizer.from_pretrained(NAME)(SENTENCE, return_tensors="pt")
    # With labels the model returns its loss, so the gradients are those of training.
    return model, {**tokens, "labels": tokens["input_ids"], "use_cache": False}

"""The vision models that genq can show images to, by the `model_type` in their config."""

from genq_engine.vision.idefics3 import Idefics3Tower

FAMILIES = {"idefics3": Idefics3Tower}

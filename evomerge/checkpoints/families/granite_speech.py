"""IBM's Granite Speech, some of whose releases keep a LoRA adapter of the language model beside their weights."""

from evomerge.checkpoints.family import Family

FAMILY = Family(
    model_types=("granite_speech", "granite_speech_plus"),
    transcribes=True,
    own_adapter_key="has_lora_adapter",
    instruction="can you transcribe the speech into a written format?",
)

"""The Hugging Face integration."""

from importlib import import_module

try:
    for _package in ("transformers", "accelerate"):
        import_module(_package)
except ImportError as error:
    raise ModuleNotFoundError(
        "trainhealth.integrations.huggingface needs transformers and accelerate: "
        'pip install "trainhealth[huggingface]"',
        name=error.name,
    ) from error

from augwise.embeddings.embedder import images_for
from augwise.models.registry import Heads, as_encoder, model_name
from augwise.models.registry import ModelLike as Model

__all__ = ["Heads", "Model", "as_encoder", "images_for", "model_name"]

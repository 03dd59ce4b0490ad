"""The quantities of the concentration theory (Huang et al. 2023), as functions of tensors.

N counts images, m the views of an image, and D the features. Embeddings are normalised, so r = 1.
"""

from augwise.theory.bound import Bound, error_bound
from augwise.theory.distance import augmented_distance, lipschitz, nested_views
from augwise.theory.measures import (
    alignment,
    class_centres,
    divergence,
    effective_rank,
    info_nce_split,
    misaligned_share,
    uniformity,
    worst_alignment,
)
from augwise.theory.parts import Concentration, MainPart, concentration, concentration_curve

__all__ = [
    "Bound",
    "Concentration",
    "MainPart",
    "alignment",
    "augmented_distance",
    "class_centres",
    "concentration",
    "concentration_curve",
    "divergence",
    "effective_rank",
    "error_bound",
    "info_nce_split",
    "lipschitz",
    "misaligned_share",
    "nested_views",
    "uniformity",
    "worst_alignment",
]

from augwise.data.neighbours import kmeans_centres, nearest, nearest_others

__all__ = ["kmeans_centres", "nearest", "nearest_others"]
